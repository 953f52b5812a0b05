"""`gs://` paths, on a folder that stands in for the bucket. Orbax's own client is not covered."""

import threading

import pytest
from etils import epath
from etils.epath import backend, gpath
from helpers import examples, run

from diffcanvas.common import lock
from diffcanvas.data import Task, load_tokenizer, make_sudoku_ds
from diffcanvas.data.writer import write_dataset
from diffcanvas.evaluation import results
from diffcanvas.training import record


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    root = f"{tmp_path}/"

    class Bucket:
        def __getattr__(self, name):
            def call(*args, **kwargs):
                local = [x.replace("gs://", root) if isinstance(x, str) else x for x in args]
                found = getattr(backend.os_backend, name)(*local, **kwargs)
                return [path.replace(root, "gs://") for path in found] if name == "glob" else found

            return call

    monkeypatch.setattr(gpath._GPath, "_backend", Bucket())
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.6)


def test_a_dataset_is_written_to_a_bucket_and_read_through_a_checked_copy(tmp_path):
    run("generate", "--count=20", "--eval_fraction=0", "--shards=2", "--out=gs://bucket/data")
    assert len(list((tmp_path / "bucket/data").iterdir())) == 5
    ds = make_sudoku_ds("gs://bucket/data", True, 4, seed=0)
    assert (len(ds.source), next(iter(ds))["prompt"].shape) == (20, (4, 82))
    with pytest.raises(ValueError, match="--overwrite"):
        write_dataset("gs://bucket/data", Task(), [examples(["a"])])


def test_a_workdir_s_record_and_report_live_in_a_bucket(tmp_path):
    workdir = epath.Path("gs://bucket/run")
    written = record.Record({}, {}, {}, load_tokenizer("bytes").save(workdir), {})
    written.write(workdir)
    (workdir / results.CURVES).write_text('{"step": 0, "losses/total": 2.5}\n')
    run("report", workdir)
    assert record.read("gs://bucket/run") == written
    assert "<svg" in (tmp_path / "bucket/run/report.html").read_text()


def test_a_lease_keeps_others_out_while_it_is_renewed_and_lapses_after_a_kill(tmp_path):
    (tmp_path / "run").mkdir()
    with lock.exclusive("gs://run"):
        threading.Event().wait(0.7)
        assert lock.is_held("gs://run")
        with pytest.raises(lock.BusyError), lock.exclusive("gs://run"):
            pass
        left_behind = (tmp_path / "run/.lease").read_text()
    assert not lock.is_held("gs://run")
    (tmp_path / "run/.lease").write_text(left_behind)
    with lock.exclusive("gs://run"):
        assert (tmp_path / "run/.lease").read_text() != left_behind
