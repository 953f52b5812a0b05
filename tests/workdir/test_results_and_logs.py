"""Nothing that a workdir stores is lost to a later evaluation, a deletion or a torn line."""

import shutil
import threading

import pytest
from helpers import TINY_TEXT, flip, read_curves, read_held_out, read_results, run, saved_steps
from reports import save
from tensorboard.backend.event_processing import event_file_loader
from tensorboard.util import tensor_util

from diffcanvas.training.weights.stored import Weights
from diffcanvas.workdir import folder, watching
from diffcanvas.workdir.folder import Workdir

TAG = "metrics/denoising_steps"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, sums_data):
    workdir = tmp_path_factory.mktemp("run")
    flags = [f"--cfg.workdir={workdir}", f"--cfg.aux.data={sums_data}", "--cfg.num_train_steps=3"]
    flags += ["--cfg.checkpointer.save_interval_steps=1", "--cfg.log_metrics_every=1"]
    flags += ["--cfg.validation_examples=8", "--sampler=DDIM(steps=2)"]
    run("train", *TINY_TEXT[:-1], *flags)
    return workdir


@pytest.fixture
def workdir(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def as_tensorboard_shows(workdir, tag):
    """Each run's points. TensorBoard drops those at or after a step that is written later."""
    runs = {}
    for path in sorted(workdir.rglob("events.out.*"), key=lambda path: path.stat().st_mtime_ns):
        for event in event_file_loader.EventFileLoader(str(path)).Load():
            for value in (each for each in event.summary.value if each.tag == tag):
                points = runs.setdefault(str(path.parent.relative_to(workdir)), [])
                points[:] = [point for point in points if point[0] < event.step]
                points.append((event.step, float(tensor_util.make_ndarray(value.tensor))))
    return runs


def test_tensorboard_keeps_the_final_scores_and_every_other_result(workdir, tmp_path):
    place = f"--cfg.workdir={workdir}"
    run("eval", place, "--step=2")
    run("eval", place, "--step=1")
    run("eval", place, "--cfg.evals.ddim_steps2.sampler.steps=1")
    for name, rows in (("a", "1+1,2\n"), ("b", "1+1,2\n2+2,4\n")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "test.csv").write_text(f"prompt,response\n{rows}")
        run("eval", place, f"--examples={tmp_path}/{name}/test.csv")
    runs = as_tensorboard_shows(workdir, TAG)
    assert runs.pop("ddim_steps2") == [(3, 2)]
    assert sorted(runs.values()) == [[(1, 2)], [(2, 2)], [(3, 1)], [(3, 2)], [(3, 2)]]
    counts = as_tensorboard_shows(workdir, "metrics/text_count")
    assert sorted(x for name, x in counts.items() if "test.csv" in name) == [[(3, 1)], [(3, 2)]]
    assert len(read_results(workdir)) == 6


def test_an_out_folder_has_the_latest_result_on_top_and_keeps_the_others(workdir, tmp_path):
    for flags in ([], [], ["--cfg.seed=1"], ["--step=1"]):
        run("eval", f"--cfg.workdir={workdir}", f"--out={tmp_path}/out", *flags)
    found = read_results(tmp_path / "out")
    seeds = [(x.step, x.details["setups"]["ddim_steps2"]["settings"]["seed"]) for x in found]
    assert seeds == [(1, "0"), (3, "0"), (3, "1")]
    assert str(found[0].folder) == f"{tmp_path}/out"
    assert all(result.rows() and result.examples("ddim_steps2") for result in found)


def test_a_sweep_that_is_replaced_is_kept(tmp_path):
    for step in (1, 2):
        folder.Workdir(tmp_path).write_sweep({"step": step})
    assert folder.Workdir(tmp_path).sweep()["step"] == 2
    assert ['"step": 1' in path.read_text() for path in tmp_path.glob("sweeps/*")] == [True]


def test_eval_reads_the_record_once(workdir, monkeypatch):
    paths, read = [], folder.read_versioned
    monkeypatch.setattr(
        folder, "read_versioned", lambda path, *x: paths.append(path.name) or read(path, *x)
    )
    run("eval", "--cfg=text", f"--cfg.workdir={workdir}")
    assert paths == ["run.json"]


def test_the_follower_names_the_steps_that_were_deleted_before_or_while_it_read(
    workdir, monkeypatch, capsys
):
    shutil.rmtree(workdir / "checkpoints/ckpt_1")
    params, doomed = Weights.params, workdir / "checkpoints/ckpt_2"

    def read_while_it_is_deleted(self, step, **options):
        if step == 2:
            shutil.rmtree(doomed / "default")
            threading.Timer(1, shutil.rmtree, [doomed]).start()
        return params(self, step, **options)

    monkeypatch.setattr(Weights, "params", read_while_it_is_deleted)
    run("eval", f"--cfg.workdir={workdir}", "--follow", "--sampler=DDIM(steps=1)")
    said = capsys.readouterr().err
    assert "steps [1, 2] have no result" in said
    assert "damaged" not in said
    assert [(x.step, *x.metrics) for x in read_results(workdir)] == [
        (3, "ddim_steps2"),
        (3, "ddim_steps1"),
    ]


def test_the_follower_still_refuses_a_checkpoint_that_is_really_damaged(workdir, monkeypatch):
    monkeypatch.setattr(watching, "_DELETION_SECONDS", 0.1)
    flip(workdir / "checkpoints/ckpt_1/default/_METADATA", 99)
    with pytest.raises(ValueError, match="ckpt_1 is damaged"):
        run("eval", f"--cfg.workdir={workdir}", "--follow")


@pytest.mark.parametrize("tail", [b'{"step": 4, "los', b"\0\0\0\0", b'{"a": "\xc3'])
def test_a_torn_last_line_stops_neither_the_report_nor_a_resume(workdir, tail):
    before = read_curves(workdir), read_held_out(workdir)
    for name in ("training.jsonl", "validation.jsonl"):
        (workdir / name).write_bytes((workdir / name).read_bytes() + tail)
    assert (read_curves(workdir), read_held_out(workdir)) == before
    run("report", workdir)
    if tail.startswith(b'{"step'):
        run("train", f"--cfg.workdir={workdir}", "--cfg.num_train_steps=4")
        assert saved_steps(workdir)[-1] == 4
        for rows in (read_curves(workdir), read_held_out(workdir)):
            assert [row["step"] for row in rows] == [0, 1, 2, 3, 4]


def test_a_damaged_line_before_the_last_is_named(workdir):
    path = workdir / "training.jsonl"
    path.write_text("{\n" + path.read_text())
    with pytest.raises(ValueError, match=r"training\.jsonl is damaged: line 1"):
        run("report", workdir)


def test_the_results_of_steps_that_a_resume_takes_again_are_set_aside(workdir):
    shutil.rmtree(workdir / "checkpoints/ckpt_3")
    flags = ["--cfg.num_train_steps=4", "--cfg.checkpointer.save_interval_steps=9"]
    run("train", f"--cfg.workdir={workdir}", *flags)
    assert [result.step for result in read_results(workdir)] == [4]
    assert len(list(workdir.glob("abandoned/*/eval/step_3"))) == 1


@pytest.mark.parametrize("name", ["run[1]", "run*", "run?"])
def test_a_workdir_whose_name_looks_like_a_pattern_has_its_own_results_only(tmp_path, name):
    own, other = (save(tmp_path / x, [("q", "a")], {"margin": ()}) for x in (name, "run1"))
    workdir = Workdir(tmp_path / name)
    assert [str(each.folder) for each in workdir.results()] == [str(own)]
    workdir.rewind(None)
    assert other.exists() and not own.exists()
