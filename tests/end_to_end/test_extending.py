"""Each kind of addition touches only its own files. None of those here is in the package."""

import json
import pathlib
import re
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import TINY, TINY_TEXT, puzzles, read_curves, result_file, run, small_config, tokens

from diffcanvas import model
from diffcanvas.common.trees import flatten
from diffcanvas.data import BagzSource, registry
from diffcanvas.data.importing import formats
from diffcanvas.data.store import records
from diffcanvas.model import families
from diffcanvas.model.checkpoints.loaded import Model

MANUAL = pathlib.Path(__file__).parents[2] / "docs/extending.md"


@pytest.fixture(autouse=True)
def the_manual_s_files(tmp_path, monkeypatch):
    """In a folder of the user's. Those that belong in the package are put on its search path."""
    for name, code in re.findall(
        r"```python\n# (\S+\.py)\n(.*?)```", MANUAL.read_text(), re.DOTALL
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    for package, folder in ((formats, "data/importing/formats"), (families, "model/families")):
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / folder)])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    sys.path_importer_cache.pop(".", None)


def stored(folder, features):
    source = BagzSource(folder)
    return [tuple(records.parse(source[i], features)) for i in range(len(source))]


def test_a_task_and_a_sampler_work_from_outside_the_package(capsys):
    run(
        "generate",
        "--task=factors:Factors",
        "--count=300",
        "--largest=4",
        "--eval_fraction=0",
        "--out=pairs",
    )
    small = [flag for flag in TINY_TEXT[1:] if ".evals." not in flag and ".aux." not in flag]
    run(
        "train",
        "--cfg=factors_config.py",
        "--cfg.aux.data=pairs",
        *small,
        "--cfg.num_train_steps=400",
        "--cfg.evaluate_at_end=False",
    )
    # The model has seen neither reference, so only the task's own check can accept its answers.
    pathlib.Path("mine.csv").write_text("product,factors\n6,6*1\n16,2*8\n")
    run("eval", "--cfg.workdir=runs/factors_config", "--examples=mine.csv")
    metrics = result_file("runs/factors_config")["left_to_right"]
    rows = result_file("runs/factors_config", "predictions.jsonl")
    assert (metrics["accuracy"], metrics["denoising_steps"]) == (1, 6)
    assert [sorted(row["prediction"]) for row in rows] == [["*", "2", "3"], ["*", "4", "4"]]


def test_a_line_in_the_registry_gives_a_task_its_name(monkeypatch, capsys):
    sys.path.append(".")
    monkeypatch.setitem(registry.TASKS, "factors", "factors:Factors")
    run("generate", "--task=factors", "--count=1", "--largest=2", "--eval_fraction=0", "--out=a")
    assert stored("a", ("product", "factors")) == [("4", "2*2")]
    with pytest.raises(SystemExit):
        run("generate", "--task=factors", "--count=1", "--climb=2", "--out=b")
    assert "unrecognized arguments: --climb=2" in capsys.readouterr().err
    with pytest.raises(ValueError, match="The Text task has no generator"):
        run("generate", "--task=text", "--count=1", "--out=b")


def test_an_objective_is_one_file(puzzle_data):
    sys.path.append(".")
    flags = [f"--cfg.aux.data={puzzle_data}", "--cfg.model.objective=py::one_shot.OneShot()"]
    flags += ["--cfg.train_losses={}", "--cfg.model.backbone.recurrence=None"]
    run("train", *TINY, *flags, "--cfg.num_train_steps=20", "--cfg.log_metrics_every=20")
    first, last = read_curves("runs/sudoku")
    assert first["losses/total"] == first["losses/one_shot"] > last["losses/one_shot"]


def test_a_file_format_is_one_file_and_serves_every_task():
    ((puzzle, solution),) = puzzles(1)
    pathlib.Path("a.toml").write_text(f'[[rows]]\nPuzzle = "{puzzle}"')
    pathlib.Path("b.toml").write_text('[[rows]]\nprompt = "Hi"\nanswer = "Ho"')
    pathlib.Path("c.toml").write_text('[[rows]]\nproduct = "6"\nfactors = "2*3"')
    for name, *task in (["a"], ["b"], ["c", "--task=factors:Factors"]):
        run("convert", f"{name}.toml", f"--out={name}", "--eval_fraction=0", *task)
    assert stored("a", ("puzzle", "solution")) == [(" ".join(puzzle), " ".join(solution))]
    assert stored("b", ("prompt", "response")) == [("Hi", "Ho")]
    assert stored("c", ("product", "factors")) == [("6", "2*3")]


@pytest.mark.slow
def test_a_kind_of_checkpoint_is_one_file_and_loads_trains_and_exports(tmp_path, sums_data):
    sizes = {"num_embed": 263, "attention_types": "G"}
    backbone = model.Gemma(config=small_config(**sizes))
    params = jax.jit(backbone.init)(jax.random.key(0))
    (base := tmp_path / "base").mkdir()
    tensors = {
        path.replace("/", "."): np.ascontiguousarray(np.asarray(weight).T)
        for path, weight in flatten(params).items()
    }
    safetensors.numpy.save_file(tensors, base / "model.safetensors")
    config = {"model_type": "transposed", "sizes": vars(backbone.config)}
    (base / "config.json").write_text(json.dumps(config))

    prompt, canvas = tokens(0, 1, 5), tokens(1, 1, 4)
    loaded = model.from_pretrained(base)
    padded = np.pad(prompt, ((0, 0), (0, 3)), constant_values=loaded.special_tokens.pad)
    expected = Model(backbone, params).denoise(prompt, canvas)
    np.testing.assert_allclose(loaded.denoise(padded, canvas), expected, atol=1e-5)

    flags = [
        f"--cfg.aux.checkpoint={base}",
        "--cfg.aux.tokenizer=bytes",
        f"--cfg.aux.data={sums_data}",
    ]
    flags += ["--cfg.model.lora.targets=('mlp',)", "--cfg.optimizer=py::optax.adam(0.1)"]
    flags += ["--cfg.aux.num_canvases=1", "--cfg.aux.canvas_size=4", "--cfg.evals={}"]
    run("train", "--cfg=text", *flags, "--cfg.num_train_steps=1")
    run("export", "--cfg.workdir=runs/text", "--out=export")
    exported = safetensors.numpy.load_file(next(tmp_path.glob("export/*.safetensors")))
    changed = {name for name, x in tensors.items() if not np.array_equal(x, exported[name])}
    assert changed == {"layer_0.mlp.gating_einsum", "layer_0.mlp.linear"}


def test_an_unknown_kind_of_checkpoint_is_refused_with_those_that_are_known(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(ValueError, match=r"'mamba'.*It reads diffusion_gemma, .*, transposed"):
        model.from_pretrained(tmp_path)


def test_the_task_and_scorer_that_the_first_release_documented_still_work(tmp_path):
    for path in (pathlib.Path(__file__).parents[1] / "fixtures/format_1").glob("sums*.py"):
        (tmp_path / path.name).write_text(path.read_text())
    lines = (f"{i}+{j}={i + j}\n" for i in range(7) for j in range(7))
    (tmp_path / "sums.txt").write_text("".join(lines))
    run("convert", "sums.txt", "--task=sums:Sums", "--out=sums_data")
    run(
        "train",
        "--cfg=sums_config.py",
        *TINY_TEXT[1:],
        "--cfg.aux.data=sums_data",
        "--cfg.num_train_steps=1",
    )
    assert next(iter(result_file("runs/sums_config")["entropy_bound"])) == "sum_accuracy"
