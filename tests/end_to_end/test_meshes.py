import json
import os
import pathlib
import subprocess
import sys

import pytest
from helpers import COMMAND, REFERENCE, TINY, read_curves, trainer_of


def check(*cases):
    """Each case has a mesh's fields, the weights' form, and the share of them on one device."""
    command = [sys.executable, "-m", "end_to_end.on_eight_devices", json.dumps(cases)]
    results = json.loads(subprocess.check_output(command, cwd=pathlib.Path(__file__).parents[1]))
    for case, result in zip(cases, results, strict=True):
        # In 8 bits, a last digit can round an input to the next step.
        limit = 1e-2 if "int8" in case.get("form", "") else 1e-4
        assert {name: x for name, x in result["errors"].items() if not x < limit} == {}, case
        assert result["same_answers"], case
        assert result["share_held"] == pytest.approx(case["held"], abs=0.03), case
        assert result["share_moved"] < 0.05, case


@pytest.mark.slow
@pytest.mark.ci
def test_sampling_with_the_weights_in_place_gives_one_device_s_results():
    check({"mesh": {}, "held": 1 / 8})


@pytest.mark.slow
def test_every_mesh_gives_one_device_s_logits_loss_and_gradients():
    check(
        *({"mesh": {"data": rows}, "held": rows / 8, "train": True} for rows in (1, 2, 4, 8)),
        {"mesh": {"heads": "none", "vocab": "data", "embed": "model"}, "held": 0.4, "train": True},
        {"mesh": {"data": 2}, "held": 1 / 4, "form": "lora"},
        {"mesh": {}, "held": 1 / 8, "form": "int8 lora"},
    )


@pytest.mark.slow
@pytest.mark.ci
def test_a_job_on_a_mesh_with_microbatches_equals_one_on_a_single_device(tmp_path, puzzle_data):
    flags = [
        "--cfg=sudoku_lora",
        f"--cfg.aux.checkpoint={REFERENCE}",
        f"--cfg.aux.data={puzzle_data}",
        "--cfg.aux.tokenizer=cells",
        "--cfg.train_ds.batch_size=16",
        "--cfg.train_ds.canvas_size=96",
        "--cfg.eval_ds.canvas_size=96",
        "--cfg.model.backbone.dtype=float32",
        "--cfg.model.lora.base_dtype=int8",
        "--cfg.sharding.params.min_size_to_shard_mb=0",
        "--cfg.num_train_steps=3",
        "--cfg.log_metrics_every=1",
        "--cfg.aux.learning_rate=0.01",
        # The tests above compare sampling, and that of two processes compares validation.
        "--cfg.validation_examples=0",
        "--cfg.evaluate_at_end=False",
    ]
    found = []
    for devices, more in (("1", []), ("8", ["--cfg.mesh.data=4", "--cfg.microbatches=2"])):
        command = [*COMMAND, "train", *flags, *more, f"--cfg.workdir={tmp_path / devices}"]
        subprocess.run(command, check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": devices})
        found.append([row["losses/total"] for row in read_curves(tmp_path / devices)])
    assert len(found[0]) > 2 and found[1] == pytest.approx(found[0], rel=1e-4)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cfg.mesh.data=3", "does not divide 1 devices"),
        ("--cfg.mesh.experts=tensor", "Mesh.experts must be data, model or none"),
        ("--cfg.mesh=py::diffcanvas.model.Margin()", "must be a Mesh"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(flag, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(*TINY, flag).init_state()
