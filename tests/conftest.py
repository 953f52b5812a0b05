import gc
import os
import pathlib

import emulator

os.environ.update(emulator.ANONYMOUS)
os.environ.pop("CLOUDSDK_CONFIG", None)
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ["HF_HUB_OFFLINE"] = "1"
# Tiny models spend their time compiling, which the first flag makes about three times as fast.
# Splitting a program to compile it on several cores is wasted when each core has a worker.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)

import hypothesis
import jax
import pytest

# By default Python's collector keeps walking the objects of JAX, TensorFlow and every trace.
gc.set_threshold(100_000, 50, 100)

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """These files are long, and at the end would leave one worker running alone."""
    first = ("test_kills_and_processes", "test_meshes", "test_validation", "test_warm_start")
    first += ("test_kauldron_parts", "test_microbatches", "test_policy_gradient", "test_rl")
    items.sort(key=lambda item: item.path.stem not in first)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Caches and XManager's database stay out of the user's home. Jobs share compiled programs.

    With DIFFCANVAS_TEST_CACHE, so do all of the workers, and later calls of pytest.
    """
    home = tmp_path_factory.mktemp("home")
    compiled = os.environ.get("DIFFCANVAS_TEST_CACHE")
    compiled = compiled or str(tmp_path_factory.getbasetemp() / "compiled")
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", compiled)
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
        yield


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled program keeps memory maps, and Linux allows a process 65,530 of them."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def puzzle_data(tmp_path_factory):
    import helpers

    folder = tmp_path_factory.mktemp("puzzles")
    helpers.run("generate", "--count=80", "--eval_fraction=0.4", f"--out={folder}")
    return folder


@pytest.fixture(scope="session")
def sums_data(tmp_path_factory):
    import helpers

    return helpers.write_pairs(tmp_path_factory.mktemp("sums"), helpers.SUMS)


@pytest.fixture(scope="session")
def reference():
    import helpers

    from diffcanvas import model

    return model.from_pretrained(helpers.REFERENCE)


@pytest.fixture(scope="session")
def chat_checkpoint(tmp_path_factory):
    import tiny_chat

    return tiny_chat.write(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def chat_model(chat_checkpoint):
    """It has all three rules, and an engine of 4 slots for each."""
    import diffcanvas

    samplers = [
        "Confidence(threshold=0.5, trial=0.2)",
        "Autoregressive",
        "Speculative(threshold=0)",
    ]
    overrides = {"samplers": samplers, "eval_ds.batch_size": 4, "evals.*.max_tokens": 20}
    overrides["evals.speculative_threshold0.sampler.span"] = 6  # Its drafts would never pay.
    return diffcanvas.load(chat_checkpoint, overrides=overrides)
