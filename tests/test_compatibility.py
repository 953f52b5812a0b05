"""Files of every released format still open whole. Never regenerate these fixtures."""

import json
import pathlib
import shutil

import pytest
from helpers import result_file, run

from diffcanvas.training.checkpointer import saved_steps

FORMAT_1 = pathlib.Path(__file__).parent / "fixtures" / "format_1"


def test_a_workdir_and_dataset_of_format_1_evaluate_as_they_did_and_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    run("eval", "--cfg.workdir=run", "--cfg.aux.data=data", "--out=now")
    assert result_file("now", "predictions.jsonl") == result_file("run", "predictions.jsonl")
    run("report", "run")
    flags = pathlib.Path("flags.txt").read_text().splitlines()
    run("train", *flags, "--cfg.num_train_steps=3", "--cfg.evaluate_at_end=False")
    assert saved_steps("run") == [2, 3]


@pytest.mark.parametrize("name", ["run/run.json", "data/manifest.json"])
def test_a_later_format_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    path = pathlib.Path(name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99; upgrade"):
        run("eval", "--cfg.workdir=run", "--cfg.aux.data=data")
