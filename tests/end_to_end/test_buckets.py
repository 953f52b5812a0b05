"""`gs://` paths, through the real clients and an emulator."""

import itertools
import json
import threading
import time
import uuid

import emulator
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from etils import epath
from helpers import (
    REFERENCE,
    SUMS,
    TINY_TEXT,
    examples,
    read_curves,
    read_results,
    result_file,
    run,
    saved_steps,
    scalars,
    spawn,
    wait_for,
)

from diffcanvas import model
from diffcanvas.common.errors import UserError
from diffcanvas.common.storage import checksums, files, lock
from diffcanvas.common.storage.files import write_atomically
from diffcanvas.common.trees import flatten
from diffcanvas.data import Task
from diffcanvas.data.importing.formats.sources import expand
from diffcanvas.data.store.writer import write_dataset
from diffcanvas.model.checkpoints.orbax import Orbax
from diffcanvas.model.checkpoints.tensors import Safetensors
from diffcanvas.training.loop import Loop
from diffcanvas.workdir.folder import Workdir


@pytest.fixture(scope="module")
def cloud():
    """One for all tests, since TensorStore reads its address once."""
    with emulator.running() as running, pytest.MonkeyPatch.context() as patch:
        for name, value in running.environment.items():
            patch.setenv(name, value)
        patch.setattr(lock, "LEASE_SECONDS", 0.6)
        yield running


@pytest.fixture
def bucket(cloud):
    cloud.mend()
    return cloud.make_bucket(f"b{uuid.uuid4().hex}")


def write_sums(folder):
    lines = [json.dumps({"prompt": prompt, "response": answer}) for prompt, answer in SUMS]
    (folder / "sums.jsonl").write_text("\n".join(lines))
    return folder / "sums.jsonl"


def download(remote, local):
    for name in checksums._listing(epath.Path(remote)):
        files.copy(f"{remote}/{name}", local / name)
    return local


@pytest.mark.slow
def test_a_killed_job_in_a_bucket_resumes_and_matches_a_local_one(cloud, bucket, tmp_path, capsys):
    flags = [
        *("--cfg=text", "--cfg.aux.tokenizer=cells", "--cfg.num_train_steps=6"),
        *("--cfg.aux.prompt_len=32", "--cfg.aux.num_canvases=1", "--cfg.aux.canvas_size=4"),
        *("--cfg.model.lora.targets=('self_conditioner',)", "--cfg.model.backbone.remat=False"),
        *("--cfg.model.objective.self_conditioning=1.0", "--cfg.model.objective.encoder_weight=0."),
        *("--cfg.optimizer=py::optax.adam(0.01)", "--cfg.evals.entropy_bound.sampler.steps=2"),
        *("--cfg.checkpointer.save_interval_steps=2", "--cfg.checkpointer.max_to_keep=2"),
        *("--cfg.log_metrics_every=1", "--cfg.evaluate_at_end=False"),
    ]
    cloud.upload(write_sums(tmp_path).parent, bucket, "raw")
    places = {
        tmp_path: (tmp_path / "sums.jsonl", REFERENCE),
        bucket: (f"{bucket}/raw/sums.jsonl", cloud.upload(REFERENCE, bucket, "base")),
    }
    for root, (file, base) in places.items():
        run("convert", file, f"--out={root}/data", "--shards=2")
        workdir = f"--cfg.workdir={root}/run"
        train = ["train", f"--cfg.aux.checkpoint={base}", f"--cfg.aux.data={root}/data", *flags]
        if root == bucket:
            kill_while_saving(cloud, [*train, workdir])
            assert saved_steps(f"{root}/run") == [2]
            (epath.Path(root) / "run/.lease").unlink()  # As if its minute were over.
        run(*train, workdir)
        run("eval", workdir)
        run("report", f"{root}/run")
        run("export", workdir, f"--out={root}/export")
    assert "Resuming from step 2." in capsys.readouterr().err
    assert saved_steps(f"{bucket}/run") == saved_steps(tmp_path / "run") == [4, 6]

    copy = download(bucket, tmp_path / "copy")
    for name in ("data/manifest.json", "export/config.json"):
        assert (copy / name).read_bytes() == (tmp_path / name).read_bytes()
    exports = [model.from_pretrained(f"{root}/export").params for root in places]
    np.testing.assert_equal(*jax.device_get(exports))
    assert read_results(epath.Path(bucket) / "run")[0].rows() == result_file(
        tmp_path / "run", "predictions.jsonl"
    )
    losses = [[row["losses/total"] for row in read_curves(f"{r}/run")] for r in places]
    assert losses[0] == losses[1] and len(losses[0]) == 7
    assert list(scalars(copy / "run/train")["losses/total"]) == list(range(7))
    assert "wrong of" in (copy / "run/report.html").read_text()
    checksums.verify(epath.Path(copy / "run/checkpoints/ckpt_6"))  # The bucket's sums are ours.

    (epath.Path(bucket) / "run/checkpoints/ckpt_6/interval.json").write_text('{"x": [1, 1]}')
    with pytest.raises(ValueError, match=r"interval\.json has changed"):
        run("eval", workdir)
    cloud.fault = lambda method, path: 403 if "/upload/" in path and "ocdbt" in path else None
    with pytest.raises(ValueError, match=r"(?s)Saving step 6 failed.*Storage Object User"):
        run(*train, workdir)
    assert "Going back to step 4" in capsys.readouterr().err
    assert read_results(epath.Path(bucket) / "run") == []
    assert len(list(epath.Path(bucket).glob("run/abandoned/*/eval/step_6/*/metrics.json"))) == 1


def test_a_first_job_in_a_bucket_inherits_nothing(cloud, bucket):
    workdir = Workdir(f"{bucket}/run")
    left = ["run.json", "train/events.out.tfevents.1", "eval/step_3/a/metrics.json"]
    for name in (*left, "notes/mine.txt"):
        write_atomically(workdir.path / name, name)
    aside = workdir.rewind(None)
    assert [(aside / name).read_text() for name in left] == left
    assert sorted(path.name for path in workdir.path.iterdir()) == ["abandoned", "notes"]


def test_a_folder_or_a_glob_in_a_bucket_gives_its_files(cloud, bucket, tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("deep/a.jsonl", "b.csv", "README.md", ".c.csv"):
        (tmp_path / name).write_text("x")
    folder = cloud.upload(tmp_path, bucket, "raw")
    assert expand(str(folder)) == [f"{folder}/b.csv", f"{folder}/deep/a.jsonl"]
    assert expand(f"{folder}/*/*.jsonl") == [f"{folder}/deep/a.jsonl"]


def kill_while_saving(cloud, command):
    reached, dead = threading.Event(), threading.Event()

    def hold(method, path):
        if method == "POST" and "ckpt_4/default/ocdbt" in path:
            reached.set()
            dead.wait(60)
            return "drop"

    cloud.fault = hold
    with spawn(*command) as job:
        try:
            wait_for(reached.is_set, job)
        finally:
            job.kill()
    dead.set()
    cloud.mend()


@pytest.mark.parametrize("kind", [Safetensors, Orbax])
def test_a_large_tensor_is_fetched_once_and_a_row_of_it_cheaply(cloud, bucket, tmp_path, kind):
    table = np.random.default_rng(0).integers(0, 2**31, (6000, 1024), np.int32).view(np.float32)
    if kind is Orbax:  # In chunks that span several of the 8 MiB pieces of a safetensors file.
        chunks = {"table": ocp.SaveArgs(chunk_byte_size=table.nbytes // 2)}
        ocp.PyTreeCheckpointer().save(tmp_path / "c", {"table": table}, save_args=chunks)
    else:
        (tmp_path / "c").mkdir()
        safetensors.numpy.save_file({"table": table}, tmp_path / "c/model.safetensors")
    tensors = kind(cloud.upload(tmp_path / "c", bucket, "c"))
    tensors.fill("table", 0, found := np.empty_like(table))
    assert found.tobytes() == table.tobytes()
    assert 0.9 < cloud.served / table.nbytes < 1.01
    cloud.mend()
    assert tensors.read_rows("table", [7, 3, 9]).tobytes() == table[[7, 3, 9]].tobytes()
    assert cloud.served < 1.01 * (table.nbytes // 2 if kind is Orbax else table[:3].nbytes)


def test_a_dropped_connection_is_retried(cloud, bucket, reference):
    source, requests = cloud.upload(REFERENCE, bucket, "base"), itertools.count()
    cloud.fault = lambda method, path: "drop" if next(requests) in (3, 60, 61) else None
    found = flatten(model.from_pretrained(source).params)
    np.testing.assert_equal(jax.device_get(found), jax.device_get(flatten(reference.params)))
    assert next(requests) > 61
    assert cloud.served < 1.2 * sum(path.stat().st_size for path in REFERENCE.glob("model*"))


@pytest.mark.parametrize(
    "command",
    [
        "generate --count=1 --out=PLACE",
        "convert PLACE/a.csv --out=unused",
        "report PLACE",
        "eval --cfg.workdir=PLACE",
        "eval --cfg.workdir=PLACE --follow",
        "train --cfg=text --cfg.workdir=PLACE",
        "train --cfg=text --cfg.aux.checkpoint=PLACE",
        "check --cfg=text --cfg.aux.data=PLACE",
    ],
)
def test_a_missing_or_forbidden_bucket_is_named(cloud, bucket, command):
    with pytest.raises(UserError, match="The bucket gs://absent does not exist"):
        run(*command.replace("PLACE", "gs://absent/x").split())
    cloud.fault = lambda method, path: 403
    with pytest.raises(UserError, match=rf"Cannot use {bucket}/x.*\n.*Storage Object User"):
        run(*command.replace("PLACE", f"{bucket}/x").split())


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_write_stops_a_job_before_it_trains(cloud, bucket, sums_data, status):
    cloud.fault = lambda method, path: None if method == "GET" else status
    with pytest.raises(UserError, match=rf"Cannot use {bucket}/run.*\n.*Storage Object User"):
        run("train", *TINY_TEXT, f"--cfg.aux.data={sums_data}", f"--cfg.workdir={bucket}/run")


def test_a_dataset_is_replaced_only_on_request(bucket):
    write_dataset(f"{bucket}/data", Task(), [examples(["a", "b"])], shards=2)
    with pytest.raises(ValueError, match="--overwrite"):
        write_dataset(f"{bucket}/data", Task(), [examples(["a"])])
    write_dataset(f"{bucket}/data", Task(), [examples(["a"])], overwrite=True)
    names = {path.name for path in epath.Path(bucket, "data").iterdir()}
    assert names == {"manifest.json", "train.bagz", "eval.bagz"}


def test_a_lease_keeps_others_out_while_it_is_renewed_and_lapses_after_a_kill(bucket):
    lease = epath.Path(folder := f"{bucket}/run") / ".lease"
    with lock.exclusive(folder):
        threading.Event().wait(0.7)
        assert lock.is_held(folder)
        with pytest.raises(lock.BusyError), lock.exclusive(folder):
            pass
        left_behind = lease.read_text()
    assert not lock.is_held(folder)
    lease.write_text(left_behind)
    with lock.exclusive(folder):
        assert lease.read_text() != left_behind


def test_kauldron_s_permission_mode_is_still_refused_in_a_bucket(bucket):
    """`Checkpointer._ckpt_mgr`."""
    from kauldron import kd

    options = kd.ckpts.Checkpointer(workdir=bucket, save_interval_steps=1)._ckpt_mgr.options
    with pytest.raises(NotImplementedError, match="mode"):
        epath.Path(bucket, "a").mkdir(mode=options.file_options.path_permission_mode)


def take_over(lease):
    """As another job would after a lapse. It writes again if it crossed a renewal."""
    taken = f"another {time.time() + 60}"
    for _ in range(3):
        lease.write_text(taken)
        time.sleep(lock.LEASE_SECONDS)
        if lease.read_text() == taken:
            return taken
    raise AssertionError("The holder keeps renewing a lease that is no longer its own.")


def test_a_holder_whose_lease_was_taken_neither_renews_nor_removes_it(bucket):
    lease = epath.Path(folder := f"{bucket}/run") / ".lease"
    with lock.exclusive(folder) as check:
        check()
        taken = take_over(lease)
        with pytest.raises(UserError, match="lost its lease"):
            check()
    assert lease.read_text() == taken


def test_a_job_that_loses_its_lease_writes_no_checkpoint(bucket, sums_data, monkeypatch):
    lease, train = epath.Path(workdir := f"{bucket}/run") / ".lease", Loop._train

    def train_and_be_replaced(*args, **options):
        take_over(lease)
        return train(*args, **options)

    monkeypatch.setattr(Loop, "_train", train_and_be_replaced)
    flags = [f"--cfg.aux.data={sums_data}", f"--cfg.workdir={workdir}", "--cfg.num_train_steps=1"]
    with pytest.raises(UserError, match="lost its lease"):
        run("train", *TINY_TEXT, *flags)
    assert (saved_steps(workdir), read_curves(workdir)) == ([], [])
