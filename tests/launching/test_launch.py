import json
import pathlib
import re
import shutil
import socket
import subprocess
import sys
from unittest import mock

import kubernetes_validate
import pytest
from helpers import ONE_EVALUATOR, ROOT, TINY, record_of, result_file, run, snapshot, spawn
from reports import save, save_training

from diffcanvas.launching import image, machines

CLOUD = ["launch", "--cfg=sudoku_lora", "--cfg.workdir=gs://bucket/run", "--image=example/image:1"]


@pytest.fixture
def offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("A connection was attempted.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


@pytest.mark.slow
@pytest.mark.ci
def test_a_local_sweep_trains_and_follows_each_point_and_a_failed_one_fails_the_launch(
    tmp_path, puzzle_data
):
    flags = [*TINY, ONE_EVALUATOR, f"--cfg.aux.data={puzzle_data}", f"--cfg.workdir={tmp_path}/a b"]
    job = spawn("launch", *flags, "--cfg.num_train_steps=2", "--sweep=eval_ds.slice_start=999,1")
    output = job.communicate(timeout=600)[0]
    _, good = sorted((tmp_path / "a b").iterdir())
    assert job.returncode == 1
    assert f"A job failed in {tmp_path}/a b/1_slice_start-999;" in output
    assert record_of(good).config["eval_ds"]["slice_start"] == 1
    assert result_file(good)["margin"]["sudoku_count"] > 0
    assert [line.split()[0] for line in output.splitlines() if " margin " in line][-1] == good.name


def test_a_local_launch_that_succeeds_ends_with_its_table(tmp_path):
    for seed in (1, 2):
        save_training(folder := tmp_path / f"{seed}_seed-{seed}", seed=seed)
        save(folder, [(str(n), "yes") for n in range(10)], {"margin": range(2 * seed)})
    script = f"""
import sys
from diffcanvas import cli
sys.executable = "true"  # In place of each job.
cli.main(["launch", "--cfg=sudoku", "--cfg.workdir={tmp_path}", "--sweep=seed=1,2"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert f"Compare: diffcanvas report {tmp_path}/1_seed-1 {folder}" in output
    last = output.strip().splitlines()[-1].split()
    assert last[:6] == [tmp_path.name, "margin", "2", "30.0%", "±", "14.1"]


def on_vertex(*flags):
    with (
        mock.patch("google.cloud.aiplatform_v1.JobServiceClient") as client,
        mock.patch("xmanager.cloud.auth.get_project_name", return_value="project"),
    ):
        run(*CLOUD, "--executor=vertex", *flags)
    return [call.kwargs for call in client.return_value.create_custom_job.call_args_list]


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

    calls = on_vertex(f"--accelerator={accelerator}")
    assert {call["parent"] for call in calls} == {"projects/project/locations/us-central1"}
    pools = [call["custom_job"].job_spec.worker_pool_specs[0] for call in calls]
    assert [pool.machine_spec for pool in pools] == [aiplatform_v1.MachineSpec(machine)] * 2
    assert [pool.container_spec.args[0] for pool in pools] == ["train", "eval"]
    assert "--cfg.workdir=gs://bucket/run" in pools[1].container_spec.args


def on_kubernetes(*flags):
    """The objects that are submitted, each checked against the API's schema."""
    with (
        mock.patch("kubernetes.client.BatchV1Api") as batch,
        mock.patch("kubernetes.client.CoreV1Api", batch),
        mock.patch("kubernetes.config.new_client_from_config"),
    ):
        run(*CLOUD, "--executor=kubernetes", *flags)
    objects = json.loads(json.dumps([c.kwargs["body"] for c in batch.return_value.method_calls]))
    for each in objects:
        kubernetes_validate.validate(each, "1.33", strict=True)
        assert re.fullmatch("[a-z][-a-z0-9]{,55}[a-z0-9]", each["metadata"]["name"])
    return objects


def test_a_16_chip_slice_is_an_indexed_job_of_four_hosts_behind_a_service(offline):
    service, job, follower = on_kubernetes(
        "--accelerator=tpu_v6e=16", "--eval_accelerator=tpu_v6e=4", "--cfg.train_ds.batch_size=16"
    )
    name, spec, pod = job["metadata"]["name"], job["spec"], job["spec"]["template"]["spec"]
    assert (spec["completionMode"], spec["completions"], spec["parallelism"]) == ("Indexed", 4, 4)
    assert pod["subdomain"] == service["metadata"]["name"]
    assert (service["spec"]["clusterIP"], service["spec"]["selector"]) == (
        "None",
        {"job-name": name},
    )
    assert pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == "4x4"
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {"google.com/tpu": "4"}
    assert "--distributed" in container["args"]
    assert "--distributed" not in follower["spec"]["template"]["spec"]["containers"][0]["args"]
    with pytest.raises(kubernetes_validate.ValidationError):  # The schema does refuse things.
        kubernetes_validate.validate(job | {"spec": spec | {"completion": 4}}, "1.33", strict=True)


@pytest.mark.parametrize(
    ("flag", "label", "value"),
    [
        ("--capacity=spot", "gke-spot", "true"),
        ("--capacity=flex_start", "gke-flex-start", "true"),
        ("--reservation=ours", "reservation-name", "ours"),
    ],
)
def test_one_h100_on_kubernetes_names_its_capacity_and_outlives_preemption(
    offline, flag, label, value
):
    spec = on_kubernetes("--accelerator=h100=1", flag)[0]["spec"]
    pod = spec["template"]["spec"]
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-accelerator": "nvidia-h100-80gb",
        f"cloud.google.com/{label}": value,
    }
    assert pod["containers"][0]["env"] == [{"name": "JAX_PLATFORMS", "value": "cuda,cpu"}]
    lost_node, stopped = spec["podFailurePolicy"]["rules"]
    assert (lost_node["action"], stopped["action"], pod["restartPolicy"]) == (
        "Ignore",
        "Ignore",
        "Never",
    )
    assert lost_node["onPodConditions"][0]["type"] == "DisruptionTarget"
    assert stopped["onExitCodes"]["values"] == [143]


RESERVATION = "projects/p/zones/us-central1-a/reservations/ours"


@pytest.mark.parametrize(
    ("flags", "strategy", "reserved"),
    [
        (["--accelerator=h100=8"], "STANDARD", []),
        (["--accelerator=h100=1"], "FLEX_START", []),
        (["--accelerator=h200=8", "--capacity=spot"], "SPOT", []),
        (["--accelerator=h200=8", f"--reservation={RESERVATION}"], "STANDARD", [RESERVATION]),
    ],
)
def test_vertex_is_told_where_a_machine_comes_from(offline, flags, strategy, reserved):
    job = on_vertex(*flags)[0]["custom_job"].job_spec
    assert job.scheduling.strategy.name == strategy and job.scheduling.restart_job_on_worker_restart
    assert job.worker_pool_specs[0].machine_spec.reservation_affinity.values == reserved


# From the tables of Google's XPK 1.16 and, for GPUs that it lacks, of SkyPilot 0.14.
@pytest.mark.parametrize(
    ("accelerator", "machine", "label", "hosts"),
    [
        ("l4=4", "g2-standard-48", "nvidia-l4", 1),
        ("a100=2", "a2-highgpu-2g", "nvidia-tesla-a100", 1),
        ("a100_80gb=4", "a2-ultragpu-4g", "nvidia-a100-80gb", 1),
        ("h100=1", "a3-highgpu-1g", "nvidia-h100-80gb", 1),
        ("h200=8", "a3-ultragpu-8g", "nvidia-h200-141gb", 1),
        ("tpu_v5e=16", "ct5lp-hightpu-4t", "tpu-v5-lite-podslice", 4),
        ("tpu_v6e=1", "ct6e-standard-1t", "tpu-v6e-slice", 1),
        ("tpu_v6e=256", "ct6e-standard-4t", "tpu-v6e-slice", 64),
    ],
)
def test_machines_have_their_published_names(accelerator, machine, label, hosts):
    found = machines.parse(accelerator)
    assert (found.vertex_spec["machine_type"], found.hosts) == (machine, hosts)
    assert label in found.node_selector.values()


def test_vertex_s_client_knows_every_gpu():
    from google.cloud import aiplatform_v1

    types = {kind.vertex_type for kind in machines.KINDS.values()} - {None}
    assert len(types) == 6 and types <= aiplatform_v1.AcceleratorType.__members__.keys()


def test_a_cloud_s_refusal_is_passed_on(offline):
    with (
        mock.patch("kubernetes.config.new_client_from_config", side_effect=Exception("No config")),
        pytest.raises(ValueError, match="train failed: No config"),
    ):
        run(*CLOUD, "--executor=kubernetes")


def test_kubernetes_jobs_get_their_limits_and_node_selectors(offline):
    jobs = on_kubernetes("--accelerator=tpu_v6e=8", "--eval_accelerator=h100", "--sweep=seed=1,2")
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
        ("--accelerator=tpu_v5e=32", "needs --executor=kubernetes"),
        ("--accelerator=tpu_v5e=12", "128, 256 of tpu_v5e, not 12"),
        ("--accelerator=h100=2 --capacity=on_demand", "a3-highgpu-2g is not sold on demand"),
        ("--accelerator=h100=2 --reservation=ours", "a reservation's whole name"),
        ("--accelerator=h100=8 --cfg.microbatches=2", "batch_size to a multiple of 16"),
        ("--accelerator=k80", "no accelerator 'k80'"),
        ("--cfg.workdir=runs/here", "cannot reach runs/here"),
        ("--cfg.warm_start=runs/teacher", "cannot reach runs/teacher"),
        ("--sweep=sede=1,2", "Unknown config field"),
    ],
)
def test_a_launch_that_would_go_wrong_is_refused(offline, flag, message):
    with pytest.raises(ValueError, match=message):
        run(*CLOUD, "--executor=vertex", *flag.split())


def test_a_cloud_build_gets_a_clean_folder_with_its_dockerfile_and_the_tracker_s_extra(
    offline, tmp_path, monkeypatch
):
    shutil.copytree(ROOT / "docker", tmp_path / "docker")
    wanted = ["pyproject.toml", "cli.py", "mine/config.py", "evaluation/report/page/style.css"]
    others = [".venv/a.py", "env/pyvenv.cfg", "env/a.py", "runs/a/run.json", ".env", "data.jsonl"]
    for name in (*wanted, *others, "Dockerfile"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("stale")
    monkeypatch.setattr(image, "ROOT", tmp_path)
    monkeypatch.setenv("DIFFCANVAS_KERNELS", "plain")
    before, uploads = snapshot(tmp_path), []

    def upload(name, folder, upload_name):
        files = snapshot(folder := pathlib.Path(folder)).items()
        uploads.append({str(path.relative_to(folder)): text for path, text in files if text})

    with (
        mock.patch("xmanager.cloud.cloud_build.Client") as builder,
        mock.patch("xmanager.cloud.docker_lib.is_docker_installed", return_value=False),
        mock.patch("google.cloud.aiplatform_v1.JobServiceClient") as client,
        mock.patch("xmanager.cloud.auth.get_project_name", return_value="project"),
    ):
        builder.return_value.build_docker_image = upload
        run(*CLOUD[:-1], "--executor=vertex", "--accelerator=l4=1", "--cfg.tracker=wandb:mine")
    assert uploads and all(set(files) == {*wanted, "Dockerfile"} for files in uploads)
    assert b'".[cuda,wandb]"' in uploads[0]["Dockerfile"]
    assert snapshot(tmp_path) == before
    job = client.return_value.create_custom_job.call_args.kwargs["custom_job"]
    variables = job.job_spec.worker_pool_specs[0].container_spec.env
    assert ("DIFFCANVAS_KERNELS", "plain") in [(each.name, each.value) for each in variables]
