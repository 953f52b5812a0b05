import os
import platform

import jax
import pytest

from diffcanvas.evaluation import provenance


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="Only Linux can pin a job.")
def test_a_pinned_job_names_only_the_cores_that_it_may_use():
    jax.devices()  # Starts JAX's threads, which would otherwise stay pinned.
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert provenance.hardware() == f"CPU ({platform.machine()}, 1 core)"
    finally:
        os.sched_setaffinity(0, allowed)
