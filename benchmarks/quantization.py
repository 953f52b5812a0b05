"""How far 8-bit weights move a checkpoint's logits, beside what bfloat16 arithmetic alone does.

python benchmarks/quantization.py [CHECKPOINT]
"""

import dataclasses
import pathlib
import sys

import jax
import numpy as np

from diffcanvas import model
from diffcanvas.model.checkpoints.pretrained import in_8_bits
from diffcanvas.model.planning.programs import shapes_of
from diffcanvas.model.sampling_weights import quantize

tiny = pathlib.Path(__file__).parents[1] / "tests" / "fixtures" / "reference_checkpoint"
source = sys.argv[1] if len(sys.argv) > 1 else str(tiny)
exact = model.from_pretrained(source)
prompt, canvas = np.random.default_rng(0).integers(5, exact.backbone.vocab_size, (2, 8, 64))
expected = np.array(exact.denoise(prompt, canvas))


def report(name, **changes):
    logits = np.array(dataclasses.replace(exact, **changes).denoise(prompt, canvas))
    error = abs(logits - expected) / expected.std()
    same = (logits.argmax(-1) == expected.argmax(-1)).mean()
    print(
        f"{name}: the error is {np.median(error):.1%} of the logits' spread at the median and "
        f"{np.quantile(error, 0.99):.1%} at the 99th percentile; {same:.1%} keep their top token"
    )


report("bfloat16 arithmetic", backbone=dataclasses.replace(exact.backbone, dtype="bfloat16"))
report("int8 base", params=model.Pretrained(source).load(in_8_bits(shapes_of(exact.params))))
for name in ("int8", "fp8"):
    narrow = jax.jit(quantize, static_argnums=(1, 2))(exact.params, exact.backbone.input_axes, name)
    report(f"{name} sampling", params=narrow)
