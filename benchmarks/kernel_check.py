"""The kernel check of `diffcanvas doctor`. It needs only a clone and JAX.

python benchmarks/kernel_check.py
"""

import sys

import random_model  # noqa: F401  It makes the clone importable.

from diffcanvas.model.doctor import idle_gpu, kernels

if idle := idle_gpu.explain(idle_gpu.start_jax()):
    print(idle)
sys.exit(0 if kernels.report() else 1)
