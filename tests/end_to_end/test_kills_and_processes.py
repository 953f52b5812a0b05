"""Real processes, really killed. DIFFCANVAS_KILLS=20 gives the long version."""

import os
import random
import resource
import signal
import socket
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest
from helpers import (
    ONE_EVALUATOR,
    TINY,
    read_curves,
    read_held_out,
    result_file,
    run,
    saved_steps,
    spawn,
    wait_for,
    weights,
)

KILLS = int(os.environ.get("DIFFCANVAS_KILLS", "2"))


@pytest.mark.slow
@pytest.mark.ci
def test_kills_sigterm_and_a_full_disk_end_in_the_weights_of_a_run_left_alone(
    tmp_path, puzzle_data
):
    steps, workdir, rng = 40 * KILLS + 120, tmp_path / "killed", random.Random(0)
    flags = ["train", *TINY, f"--cfg.aux.data={puzzle_data}", f"--cfg.num_train_steps={steps}"]
    run(*flags, f"--cfg.workdir={tmp_path}/alone")
    flags += [f"--cfg.workdir={workdir}"]

    def start_and_see_a_save(*more):
        before = saved_steps(workdir)
        job = spawn(
            *flags,
            "--cfg.checkpointer.save_interval_steps=5",
            "--cfg.checkpointer.max_to_keep=2",
            *more,
        )
        wait_for(lambda: saved_steps(workdir)[-1:] > before[-1:], job)
        return job

    for kill in range(KILLS):
        job = start_and_see_a_save(f"--cfg.train_ds.num_workers={(kill + 1) % 3}")
        workers = psutil.Process(job.pid).children(recursive=True)
        assert bool(workers) == bool((kill + 1) % 3)
        time.sleep(rng.uniform(0, 0.3))
        if kill % 2 == 0:
            wait_for(lambda: any(workdir.glob("checkpoints/*tmp*")), job)
        job.kill()
        job.communicate(timeout=60)  # Returns when every worker has closed its output.

    job = start_and_see_a_save()
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (2000, 2000))
    output = job.communicate(timeout=120)[0]
    assert (job.returncode, "Error: " in output, "Traceback" in output) == (1, True, False), output

    job = start_and_see_a_save()
    job.terminate()
    output = job.communicate(timeout=120)[0]
    assert job.returncode == 128 + signal.SIGTERM
    assert f"step {saved_steps(workdir)[-1]} saved" in output

    run(*flags)
    np.testing.assert_equal(weights(workdir, steps), weights(tmp_path / "alone", steps))


@pytest.fixture
def start_two():
    jobs = []

    def start(*flags):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            cluster = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num_processes=2"]
        jobs.extend(spawn(*flags, *cluster, f"--process_id={index}") for index in range(2))
        return jobs[-2:]

    yield start
    for job in jobs:
        job.kill()


@pytest.mark.slow
@pytest.mark.ci
def test_two_processes_shard_the_weights_agree_with_one_and_resume_in_one(
    tmp_path, puzzle_data, start_two
):
    flags = [
        "train",
        *TINY,
        ONE_EVALUATOR,
        f"--cfg.aux.data={puzzle_data}",
        "--cfg.log_metrics_every=1",
    ]
    flags += [
        "--cfg.sharding.params.min_size_to_shard_mb=0",
        "--cfg.optimizer=py::optax.sgd(0.1, 0.9)",
    ]
    flags += [
        "--cfg.eval_ds.slice_stop=21",
        "--cfg.eval_ds.batch_size=10",
        "--cfg.num_train_steps=6",
    ]
    flags += [
        "--cfg.model.backbone.config.num_experts=4",
        "--cfg.model.backbone.config.expert_dim=8",
    ]
    flags += ["--cfg.model.backbone.config.top_k_experts=2"]
    flags += ["--cfg.validation_examples=8", "--cfg.checkpointer.best_metric_path=validation.loss"]
    flags += ["--cfg.checkpointer.save_interval_steps=2", "--cfg.checkpointer.max_to_keep=1"]
    one, two = tmp_path / "one", tmp_path / "two"
    jobs = start_two(*flags, f"--cfg.workdir={two}")
    run(*flags, f"--cfg.workdir={one}")
    outputs = [job.communicate(timeout=300)[0] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0], outputs
    assert ["Report:" in output for output in outputs] == [True, False]

    stored = (
        ocp.PyTreeCheckpointer().metadata(two / "checkpoints/ckpt_6/default").item_metadata.tree
    )
    assert stored["params"]["embedder"]["input_embedding"].storage.chunk_shape == (48, 16)
    losses = [[row["losses/total"] for row in read_curves(workdir)] for workdir in (one, two)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    held_out = [[row["validation.losses/total"] for row in read_held_out(w)] for w in (one, two)]
    np.testing.assert_allclose(*held_out, rtol=1e-4)
    assert saved_steps(two) == saved_steps(one)
    assert result_file(two)["margin"]["sudoku_count"] == 21
    assert result_file(two, "predictions.jsonl") == result_file(one, "predictions.jsonl")

    for workdir in (one, two):
        run(
            *flags,
            f"--cfg.workdir={workdir}",
            "--cfg.num_train_steps=8",
            "--cfg.evaluate_at_end=False",
        )
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), weights(one, 8), weights(two, 8)
    )


@pytest.mark.slow
@pytest.mark.ci
def test_sigterm_to_one_of_two_processes_saves_and_stops_both(tmp_path, puzzle_data, start_two):
    flags = [*TINY, f"--cfg.aux.data={puzzle_data}", f"--cfg.workdir={tmp_path}"]
    jobs = start_two(
        "train",
        *flags,
        "--cfg.num_train_steps=999999",
        "--cfg.checkpointer.save_interval_steps=999999",
    )
    wait_for(lambda: read_curves(tmp_path), *jobs)
    jobs[1].terminate()
    outputs = [job.communicate(timeout=120)[0] for job in jobs]
    assert [job.returncode for job in jobs] == [143, 143], outputs
    assert len(saved_steps(tmp_path)) == 1
