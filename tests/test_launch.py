import socket
from unittest import mock

import pytest
from helpers import ONE_EVALUATOR, TINY, result_file, run, spawn

CLOUD = ["launch", "--cfg=sudoku_lora", "--cfg.workdir=gs://bucket/run", "--image=example/image:1"]


@pytest.fixture
def offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("A connection was attempted.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


@pytest.mark.slow
def test_a_local_sweep_trains_and_follows_each_point_and_a_failed_one_fails_the_launch(
    tmp_path, puzzle_data
):
    flags = [*TINY, ONE_EVALUATOR, f"--cfg.aux.data={puzzle_data}", f"--cfg.workdir={tmp_path}/a b"]
    job = spawn("launch", *flags, "--cfg.num_train_steps=2", "--sweep=eval_ds.slice_start=999,0,1")
    output = job.communicate(timeout=600)[0]
    _, *good = sorted((tmp_path / "a b").iterdir())
    assert job.returncode == 1
    assert f"A job failed in {tmp_path}/a b/1_slice_start-999;" in output
    counts = [result_file(workdir)["margin"]["sudoku_count"] for workdir in good]
    assert counts[0] == counts[1] + 1
    run("report", *good, f"--out={tmp_path}/both.html")
    assert all(
        f"{workdir.name} on eval" in (tmp_path / "both.html").read_text() for workdir in good
    )


@pytest.mark.parametrize(
    ("accelerator", "machine"),
    [
        (
            "h100=8",
            {
                "machine_type": "a3-highgpu-8g",
                "accelerator_type": "NVIDIA_H100_80GB",
                "accelerator_count": 8,
            },
        ),
        ("tpu_v5e=4", {"machine_type": "ct5lp-hightpu-4t", "tpu_topology": "2x2"}),
    ],
)
def test_vertex_gets_two_jobs_on_the_right_machine(offline, accelerator, machine):
    from google.cloud import aiplatform_v1

    with (
        mock.patch("google.cloud.aiplatform_v1.JobServiceClient") as client,
        mock.patch("xmanager.cloud.auth.get_project_name", return_value="project"),
    ):
        run(*CLOUD, "--executor=vertex", f"--accelerator={accelerator}")
    calls = [call.kwargs for call in client.return_value.create_custom_job.call_args_list]
    assert {call["parent"] for call in calls} == {"projects/project/locations/us-central1"}
    pools = [call["custom_job"].job_spec.worker_pool_specs[0] for call in calls]
    assert [pool.machine_spec for pool in pools] == [aiplatform_v1.MachineSpec(machine)] * 2
    assert [pool.container_spec.args[0] for pool in pools] == ["train", "eval"]
    assert "--cfg.workdir=gs://bucket/run" in pools[1].container_spec.args


def test_kubernetes_jobs_get_their_limits_and_node_selectors(offline):
    with (
        mock.patch("kubernetes.client.BatchV1Api") as client,
        mock.patch("kubernetes.config.new_client_from_config"),
    ):
        run(
            *CLOUD,
            "--executor=kubernetes",
            "--accelerator=tpu_v6e=8",
            "--eval_accelerator=h100",
            "--sweep=seed=1,2",
        )
    jobs = [
        call.kwargs["body"] for call in client.return_value.create_namespaced_job.call_args_list
    ]
    assert len({job["metadata"]["name"] for job in jobs}) == 4
    train, follow = (job["spec"]["template"]["spec"] for job in jobs[2:])
    assert train["containers"][0]["resources"] == {"limits": {"google.com/tpu": "8"}}
    assert train["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == "2x4"
    assert follow["nodeSelector"] == {"cloud.google.com/gke-accelerator": "nvidia-h100-80gb"}
    assert "--cfg.workdir=gs://bucket/run/2_seed-2" in follow["containers"][0]["args"]


def test_a_dry_run_prints_the_grid_and_contacts_nothing(offline, capsys):
    sweeps = ["--sweep=seed=1,2", "--sweep=model.lora.targets=('mlp','router'),('attention',)"]
    run(*CLOUD, "--executor=vertex", "--accelerator=a100=2", *sweeps, "--dry_run")
    output = capsys.readouterr().out
    assert (output.count("Work unit"), output.count("a2-highgpu-2g")) == (4, 8)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--accelerator=tpu_v5e=32", "XManager starts one host"),
        ("--accelerator=k80", "no accelerator 'k80'"),
        ("--cfg.workdir=runs/here", "cannot reach runs/here"),
        ("--sweep=sede=1,2", "Unknown config field"),
    ],
)
def test_a_launch_that_would_go_wrong_is_refused(offline, flag, message):
    with pytest.raises(ValueError, match=message):
        run(*CLOUD, "--executor=vertex", "--dry_run", flag)
