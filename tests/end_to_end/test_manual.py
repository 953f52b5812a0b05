"""The commands of the ablations page and the example notebook, run as they are printed."""

import pathlib
import re
import shlex
import sys

import nbclient
import nbformat
import pytest
from helpers import read_results, run

DOCS = pathlib.Path(__file__).parents[2] / "docs"


@pytest.mark.slow
def test_every_ablation_runs_and_its_rows_are_named_for_their_samplers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    sys.path_importer_cache.pop(".", None)
    own = re.search(r"# left_to_right.py\n(.*?)```", (DOCS / "extending.md").read_text(), re.DOTALL)
    pathlib.Path("left_to_right.py").write_text(own[1])
    for block in re.findall(r"```sh\n(.*?)```", (DOCS / "ablations.md").read_text(), re.DOTALL):
        program, *arguments = shlex.split(block.replace("\\\n", ""))
        assert program == "diffcanvas"
        run(*arguments)

    def rows(name):
        results = read_results(tmp_path / "runs" / name)
        return {row: metrics for result in results for row, metrics in result.metrics.items()}

    base = rows("base")
    assert list(base)[2:] == ["margin_steps4", "confidence_threshold0_9", "left_to_right_steps16"]
    assert base["margin_steps4"]["denoising_steps"] <= 4 < base["margin"]["denoising_steps"]
    assert base["left_to_right_steps16"]["denoising_steps"] == 8  # One for each blank.
    assert rows("uniform")["ddim_steps8"]["denoising_steps"] == 8
    assert (base["margin"]["layout"], rows("no_layout")["margin"]["layout"]) == (1, 0)
    assert "ddim_steps8" in pathlib.Path("ablations.html").read_text()


@pytest.mark.slow
def test_the_notebook_runs_and_leaves_its_kernel_s_settings_alone(tmp_path):
    notebook = nbformat.read(DOCS / "example.ipynb", 4)
    settings = """
import logging, signal, sys
def settings():
    root = logging.root
    handlers = [signal.getsignal(each) for each in signal.valid_signals() if each != signal.SIGINT]
    return list(root.handlers), root.level, root.manager.disable, handlers, sys.unraisablehook
before = settings()"""
    check = """
from absl import flags
assert not flags.FLAGS.is_parsed()
assert settings() == before, (settings(), before)"""
    new = nbformat.v4.new_code_cell
    notebook.cells = [new(settings), *notebook.cells, new(check)]
    nbclient.execute(notebook, cwd=tmp_path)
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert "['1234341221434321']" in shown
    assert re.search(r"margin: (9\d|100)\.\d%", shown)
    assert "8 1234341221434321" in shown
