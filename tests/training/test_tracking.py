"""Metrics in Weights & Biases and Trackio, both offline, and the quiet end of a job."""

import contextlib
import json
import os
import sqlite3
import sys

import pytest
from helpers import TINY_TEXT, read_curves, read_held_out, record_of, run, snapshot, spawn

FLAGS = [
    *TINY_TEXT,
    "--cfg.num_train_steps=2",
    "--cfg.log_metrics_every=1",
    "--cfg.validation_examples=8",
]


def train_apart(workdir, data, *flags, **variables):
    """In a process of its own: each service keeps threads and settings for as long as one lives."""
    place = [f"--cfg.workdir={workdir}", f"--cfg.aux.data={data}"]
    job = spawn("train", *FLAGS, *place, *flags, env=os.environ | variables, cwd=workdir.parent)
    output = job.communicate()[0]
    assert job.returncode == 0, output
    return output


def assert_has_the_run_s_figures(logged, workdir):
    def curve(name):
        return {step: row[name] for step, row in logged if name in row}

    trained = {row["step"]: row["losses/total"] for row in read_curves(workdir)}
    held_out = {row["step"]: row["validation.losses/total"] for row in read_held_out(workdir)}
    assert curve("train/losses/total") == pytest.approx(trained)
    assert curve("validation/losses/total") == pytest.approx(held_out)
    assert list(curve("entropy_bound/metrics/exact_match")) == [2]


@pytest.mark.slow
def test_wandb_gets_every_curve(tmp_path, sums_data):
    from wandb.proto import wandb_internal_pb2

    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    train_apart(tmp_path / "run", sums_data, "--cfg.tracker=wandb:mine", **offline)
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    # A LevelDB log: 7 bytes of header, then records with 7 of their own, in blocks of 32 KiB.
    content, place, part, entries = path.read_bytes(), 7, b"", []
    while place < len(content):
        if (left := -place % 2**15) < 7:
            place += left
        size, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        part, place = part + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # A whole record, or the last part of one.
            entries.append(wandb_internal_pb2.Record.FromString(part))
            part = b""
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in entry.history.item}
        for entry in entries
    ]
    assert_has_the_run_s_figures([(row.get("train_step"), row) for row in rows], tmp_path / "run")
    started = next(entry.run for entry in entries if entry.HasField("run"))
    assert (started.project, started.run_id) == ("mine", record_of(tmp_path / "run").run_id)


@pytest.mark.slow
def test_trackio_gets_every_curve_and_a_job_with_workers_ends_quietly(tmp_path, sums_data):
    flags = ["--cfg.tracker=trackio", "--cfg.train_ds.num_workers=2"]
    output = train_apart(tmp_path / "run", sums_data, *flags, TRACKIO_DIR=str(tmp_path / "db"))
    with contextlib.closing(sqlite3.connect(tmp_path / "db/diffcanvas.db")) as database:
        rows = database.execute("SELECT step, metrics FROM metrics").fetchall()
    assert_has_the_run_s_figures([(step, json.loads(x)) for step, x in rows], tmp_path / "run")
    for word in ("leaked", "Traceback", "Warning"):
        assert word not in output


@pytest.mark.parametrize(
    ("setting", "message"), [("mlflow", "must be wandb or trackio"), ("wandb", r'"\.\[wandb\]"')]
)
def test_an_unknown_or_missing_tracker_is_refused_first(tmp_path, monkeypatch, setting, message):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ValueError, match=message):
        run("train", *FLAGS, f"--cfg.workdir={tmp_path}", f"--cfg.tracker={setting}")
    assert snapshot(tmp_path) == {}
