"""Keeps compiled programs on disk, so that a command compiles only what no earlier one has."""

import contextlib
import os

import jax

from .storage.files import cache_folder

_SETTINGS = {
    "jax_compilation_cache_max_size": 2**30,  # JAX drops the least recently used programs.
    # JAX's own default is a second, and most of a sampler's programs take less than that.
    "jax_persistent_cache_min_compile_time_secs": 0.03,
}


def turn_on() -> None:
    """Leaves alone a cache that the user has set up, and each setting that has its variable."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    # Only process 0 writes to the cache, and processes that compile together must all miss it.
    if not jax.config.jax_enable_compilation_cache or jax.distributed.is_initialized():
        return
    with contextlib.suppress(OSError):  # Without a folder to write to, there is no cache.
        # Whoever can write here can make this user run their code.
        (folder := cache_folder() / "compiled").mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            for name in (name for name in _SETTINGS if name.upper() not in os.environ):
                jax.config.update(name, _SETTINGS[name])
