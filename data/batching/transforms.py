"""Applies Kauldron and Grain transforms to the examples of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import grain
import jax
import numpy as np
from kauldron import kd
from kauldron.data.py import transform_utils

from ...common.errors import UserError
from .canvases import Batch

type Transforms = Sequence[Any] | Mapping[str, Any]

_MAPS = (grain.transforms.Map, grain.transforms.RandomMap, kd.data.MapTransform)
_NEEDED = ("prompt", "prompt_length", "canvas", "canvas_mask")


def check(transforms: Transforms) -> None:
    if not isinstance(transforms, Sequence | Mapping):
        raise UserError(f"transforms must be a list, not one {type(transforms).__name__}.")
    for transform in transforms.values() if isinstance(transforms, Mapping) else transforms:
        if isinstance(transform, kd.data.FilterTransform) or not (
            isinstance(transform, _MAPS) or callable(transform)
        ):
            raise UserError(
                f"The transform {type(transform).__name__} is not a map of one example to one. A "
                "batch's records follow from its step alone, so filter the data before converting "
                "it, or use slice_start and slice_stop."
            )


def apply(transforms: Transforms, batch: Batch, seed: Sequence[int]) -> Batch:
    """Transforms each example of the batch separately, as Kauldron's pipelines do."""
    examples = [{name: x[i] for name, x in batch.items()} for i in range(len(batch["prompt"]))]
    # Grain takes a 31-bit seed. A random map gets a separate generator for each example.
    ds = grain.MapDataset.source(examples).seed(int(np.random.default_rng(seed).integers(2**31)))
    ds = transform_utils.apply_transforms(ds, transforms)
    try:
        examples = [ds[i] for i in range(len(examples))]
    except KeyError as error:
        raise UserError(
            f"A transform failed on {error}. An example has {', '.join(batch)}."
        ) from None
    if missing := [name for name in _NEEDED if name not in examples[0]]:
        raise UserError(f"A transform dropped {', '.join(missing)}, which the model needs.")
    return jax.tree.map(lambda *rows: np.stack(rows), *examples)
