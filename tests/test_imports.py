"""The shape of the package, read from its source."""

import ast
import collections
import graphlib
import importlib.util
import pathlib
import re
import tomllib

from diffcanvas.data import registry

ROOT = pathlib.Path(__file__).parents[1]
# A part may import itself and those in later rows, but not its neighbour in a row.
ORDER = [
    ("train", "eval", "launch"),
    ("cli",),
    ("commands",),
    ("launching",),
    ("configs",),
    ("inference",),
    ("training",),
    ("evaluation",),
    ("workdir",),
    ("model", "data"),
    ("layout", "common"),
]
ROW = {part: row for row, parts in enumerate(ORDER) for part in parts}
FILES = {
    ".".join(("diffcanvas", *path.relative_to(ROOT).with_suffix("").parts)): path
    for part in ROW
    for path in (*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py"))
}


def imports_of(module):
    """Our modules that it names, even inside a function or for type checking."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            names = [f"{source}.{alias.name}" for alias in node.names]
        for name in names:
            parent = name.rpartition(".")[0]
            options = (name, f"{name}.__init__", parent, f"{parent}.__init__")
            yield from [option for option in options if option in FILES][:1]


GRAPH = {module: set(imports_of(module)) for module in FILES}


def test_imports_run_one_way():
    edges = {(a.split(".")[1], b.split(".")[1]) for a in GRAPH for b in GRAPH[a]}
    assert ("training", "evaluation") in edges
    assert {(a, b) for a, b in edges if a != b and ROW[a] >= ROW[b]} == set()


def test_no_modules_import_each_other():
    assert "diffcanvas.evaluation.evaluator" in GRAPH["diffcanvas.evaluation.session"]
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def test_no_command_names_a_task():
    for module in (name for name in FILES if name.startswith("diffcanvas.commands")):
        strings = {
            node.value
            for node in ast.walk(ast.parse(FILES[module].read_text()))
            if isinstance(node, ast.Constant)
        }
        for task in registry.TASKS:
            assert task not in strings
            assert not any(f".data.{task}." in name for name in GRAPH[module])


def test_the_transformer_knows_no_task_and_no_family():
    for module in (name for name in FILES if ".networks.transformer." in name):
        assert not re.search("sudoku", FILES[module].read_text(), re.IGNORECASE)
        assert not any(".families." in name for name in GRAPH[module])


def test_only_the_migrations_know_an_earlier_format():
    for module, path in FILES.items():
        if ".migrations." not in module:
            assert not re.search(r"(earlier|first) release|edition", path.read_text()), module


def test_no_folder_holds_much_over_a_dozen_modules():
    counts = collections.Counter(p.parent for p in FILES.values() if p.name != "__init__.py")
    del counts[FILES["diffcanvas.model.families.llama"].parent]  # One for each kind of checkpoint.
    assert max(counts.values()) <= 15


def test_a_wheel_has_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {name.rpartition(".")[0] for name in FILES}
