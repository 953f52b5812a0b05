"""What each kind of card is given, and what `doctor` and `./run` make of a machine."""

import logging
import os
import shutil
import subprocess
import types

import jax
import jax.numpy as jnp
import pytest
from helpers import ROOT, mesh_of, run

from diffcanvas import model
from diffcanvas.model import chips
from diffcanvas.model.doctor import idle_gpu, kernels
from diffcanvas.model.ops import attention, grouped

CAPABILITIES = {
    "Tesla V100-SXM2-16GB": "7.0",
    "NVIDIA GeForce RTX 2080 Ti": "7.5",
    "NVIDIA A10G": "8.6",
    "NVIDIA B200": "10.0",
    "AMD Instinct MI300X": "gfx942",
}


def chosen(device_kind, queries=64):
    """The names of the kernels for attention and for experts, in bfloat16."""
    q, cache = (jax.ShapeDtypeStruct((1, n, 2, 64), jnp.bfloat16) for n in (queries, 128))
    with jax.sharding.use_abstract_mesh(mesh_of(device_kind)):
        attend = attention.kernel_for(q, [attention.Keys(cache, cache), attention.Keys(q, q)])
        matmul = grouped.kernel_for(q.dtype, jax.ShapeDtypeStruct((4, 128, 64), q.dtype))
    return attend.__name__.removeprefix("attend_"), matmul.__name__.rpartition(".")[2]


@pytest.fixture
def every_card(monkeypatch):
    """JAX's own check of cuDNN passes, as it does even on a card that is too old."""
    cards = [
        types.SimpleNamespace(device_kind=kind, compute_capability=capability)
        for kind, capability in CAPABILITIES.items()
    ]
    monkeypatch.setattr(chips, "jax", types.SimpleNamespace(devices=lambda: cards))
    monkeypatch.setattr(attention, "_cudnn_accepts", lambda q, runs: True)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)


@pytest.mark.usefixtures("every_card")
@pytest.mark.parametrize(
    ("device_kind", "dtype", "attend", "experts"),
    [
        ("Tesla T4", "float32", "plain", "tiles"),
        ("Tesla V100-SXM2-16GB", "float32", "plain", "tiles"),
        ("NVIDIA GeForce RTX 2080 Ti", "float32", "plain", "tiles"),
        ("AMD Instinct MI300X", "float32", "plain", "tiles"),
        ("NVIDIA A100-SXM4-40GB", "bfloat16", "fused", "tiles"),
        ("NVIDIA A10G", "bfloat16", "fused", "tiles"),
        ("NVIDIA L4", "bfloat16", "fused", "tiles"),
        ("NVIDIA GeForce RTX 4090", "bfloat16", "fused", "tiles"),
        ("NVIDIA B200", "bfloat16", "fused", "tiles"),
        ("NVIDIA H100 PCIe", "bfloat16", "mosaic", "hopper"),
        ("TPU v6 lite", "bfloat16", "plain", "tpu"),
    ],
)
def test_each_card_gets_what_it_can_run(monkeypatch, device_kind, dtype, attend, experts):
    assert (chips.fastest_dtype(device_kind), *chosen(device_kind)) == (dtype, attend, experts)
    assert chosen(device_kind, queries=1)[0] == "plain"
    monkeypatch.setenv("DIFFCANVAS_KERNELS", "plain")
    assert chosen(device_kind) == ("plain", "tiles")


def test_a_misspelt_choice_of_kernels_is_refused(monkeypatch):
    monkeypatch.setenv("DIFFCANVAS_KERNELS", "plane")
    with pytest.raises(ValueError, match="plain or auto"):
        chosen("cpu")


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [({"avx2"}, "float32"), ({"avx512_bf16"}, "bfloat16"), ({"amx_bf16"}, "bfloat16")],
)
def test_a_cpu_computes_in_bfloat16_only_if_it_has_the_instructions(monkeypatch, flags, dtype):
    monkeypatch.setattr(chips, "_cpu_flags", lambda: flags)
    assert model.Gemma(config=kernels._SMALL_MODEL, dtype="auto").dtype == dtype


def program(folder, name, text):
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def with_card(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(idle_gpu, "_DEVICE_FILE", tmp_path / "nvidia-smi")
    return lambda line: program(tmp_path, "nvidia-smi", f"echo '{line}'")


@pytest.mark.parametrize(
    ("listed", "installed", "remedy"),
    [
        ("Tesla T4, 580.82.07, 7.5", "", 'pip install ".[cuda]"'),
        ("Tesla T4, 550.54.15, 7.5", "13", 'pip install ".[cuda12]"'),
        ("Tesla V100, 580.82.07, 7.0", "13", 'pip install ".[cuda12]"'),
        ("Tesla T4, 470.57.02, 7.5", "12", "at least 525"),
        ("Tesla T4, 580.82.07, 7.5", "13", "LD_LIBRARY_PATH"),
        ("Failed to initialize NVML", "13", "check the driver"),
    ],
)
def test_an_idle_gpu_is_explained(with_card, monkeypatch, listed, installed, remedy):
    assert idle_gpu.explain([]) is None
    with_card(listed)
    assert idle_gpu.explain([]).endswith("JAX_PLATFORMS=cpu asks for that.")
    monkeypatch.setattr(idle_gpu, "chosen_off", lambda: None)
    monkeypatch.setattr(idle_gpu, "_has_plugin", lambda version: version == installed)
    assert remedy in idle_gpu.explain([])


def test_a_command_passes_on_the_reason_that_jax_only_logs(with_card, monkeypatch, capsys):
    def failing(devices=jax.devices):
        try:
            raise RuntimeError("Unable to load cuSPARSE.")
        except RuntimeError:
            logging.getLogger("jax._src.xla_bridge").exception("Error in jax_plugins.xla_cuda13")
        monkeypatch.setattr(jax, "devices", devices)
        return devices()

    with_card("Tesla T4, 580.82.07, 7.5")
    monkeypatch.setattr(idle_gpu, "chosen_off", lambda: None)
    monkeypatch.setattr(jax, "devices", failing)
    logging.disable(logging.ERROR)  # As a command does.
    try:
        with pytest.raises(ValueError, match="no config"):
            run("train", "--cfg=none")
        assert logging.root.manager.disable == logging.ERROR
    finally:
        logging.disable(logging.NOTSET)
    warning = capsys.readouterr().err
    assert "not on this machine's Tesla T4" in warning and "Unable to load cuSPARSE." in warning


@pytest.mark.parametrize(
    ("listed", "target"),
    [
        ("580.82.07, 8.9", ".[cuda]"),
        ("550.54.15, 7.5", ".[cuda12]"),
        ("580.82.07, 7.0", ".[cuda12]"),
        ("No devices were found", "."),
    ],
)
def test_run_installs_the_cuda_that_suits_the_card_once(tmp_path, with_card, listed, target):
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    program(tmp_path, "uv", f'[ "$1" = --version ] || echo "$@" >>{tmp_path}/calls')
    with_card(listed)
    for _ in range(2):
        subprocess.run([tmp_path / "run", "true"], env={"PATH": os.environ["PATH"]}, check=True)
    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert call.endswith(f"--editable {target}")


def test_run_starts_anew_when_the_driver_asks_for_another_cuda(tmp_path, with_card):
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv/old_plugin").mkdir(parents=True)
    (tmp_path / ".venv/installed.extra").write_text("cuda12\n")
    program(tmp_path, "uv", f"mkdir -p {tmp_path}/.venv")
    with_card("580.82.07, 8.9")
    subprocess.run([tmp_path / "run", "true"], env={"PATH": os.environ["PATH"]}, check=True)
    assert (tmp_path / ".venv/installed.extra").read_text() == "cuda\n"
    assert not (tmp_path / ".venv/old_plugin").exists()


def test_doctor_passes_sound_kernels_and_fails_a_wrong_gradient_or_a_crash(monkeypatch, capsys):
    def crashing(q, runs):
        raise NotImplementedError("no such card")

    monkeypatch.setattr(kernels, "_ATTENTION", ((1, 20, 8),))
    monkeypatch.setattr(kernels, "_CANVAS", 4)
    run("doctor")
    printed = capsys.readouterr().out
    assert "Devices: 1 × cpu" in printed and printed.count("  ok ") == 4

    outer = grouped.tiles.outer
    monkeypatch.setattr(grouped, "_outer", lambda kernel, *args: 1.1 * outer(*args))
    monkeypatch.setattr(attention, "attend_as_one_head", crashing)
    with pytest.raises(ValueError, match="A kernel failed"):
        run("doctor")
    printed = capsys.readouterr().out
    assert "NotImplementedError: no such card" in printed and printed.count("backward 1e-01") == 2
    assert printed.count("FAILED") == 3 and "DIFFCANVAS_KERNELS=plain" in printed
