"""Writing a LoRA in the format that PEFT loads, and reading such an export."""

import json
import pathlib

import jax
import numpy as np
import safetensors.numpy

from ...common.errors import CheckpointError, UserError
from ...common.trees import flatten, nest
from ..backbone import Params
from ..lora import is_added
from ..networks.transformer import parameters
from ..ops.projection import LowRank, shape_of
from ..sharding import replicated
from .export import write_additions_and_checksums, write_tensors
from .pretrained import Pretrained

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def write_adapter(out: pathlib.Path, params: Params, base: Pretrained) -> None:
    """Writes a PEFT adapter. Stacked projections, such as keys and values, share their `lora_A`."""
    if base.config.denoiser_weights:
        raise UserError(
            "--adapter does not work for DiffusionGemma. In transformers, its encoder and denoiser "
            "are separate modules, and here they share one LoRA. Export without it."
        )
    tensors, modules, rank = {}, [], 0
    for path, weight in flatten(params).items():
        if not isinstance(weight, LowRank):
            continue
        if weight.a.ndim > len(parameters.input_axes(path)) + 1:
            raise UserError("--adapter cannot write a LoRA on the experts. Export without it.")
        if (storage := base.storage(path, 0)).packed:
            raise UserError(
                f"--adapter does not work for {base.family.model_type}, which packs queries, keys "
                "and values into one module. Here they have two LoRAs. Export without it."
            )
        names, rank = storage.names, weight.a.shape[-1]
        a = np.asarray(weight.a, np.float32).reshape(-1, rank)
        b = np.asarray(weight.b, np.float32).reshape(rank, len(names), -1)
        for index, name in enumerate(names):
            modules.append(_module(base, name))
            for factor, matrix in (("A", a.T), ("B", b[:, index].T)):
                tensors[_factor(base, name, factor)] = matrix.copy()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if base.stated_backbone.abilities.is_causal else None,
        "base_model_name_or_path": base.source.partition("@")[0] if base.revision else base.source,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": rank,  # PEFT scales by their ratio.
        "target_modules": modules,
    }
    out.mkdir(parents=True, exist_ok=True)
    write_tensors(out / _WEIGHTS, tensors)
    (out / CONFIG).write_text(json.dumps(config, indent=2))
    write_additions_and_checksums(out, params)


def read_adapter(export: Pretrained, params: Params, base: Pretrained) -> Params:
    """Attaches what `write_adapter` wrote to the weights of its base."""
    export.verify()
    tensors = safetensors.numpy.load((export.folder / _WEIGHTS).read_bytes())
    weights = flatten(params)
    for path, weight in weights.items():
        axes, shape = parameters.input_axes(path), shape_of(weight)
        names = base.storage(path, len(shape)).names if axes and not is_added(path) else ()
        if not names or _factor(base, names[0], "A") not in tensors:
            continue
        a, b = (
            np.stack([tensors.pop(_factor(base, x, side)).T for x in names], 1) for side in "AB"
        )
        outputs = [shape[axis] for axis in range(-len(shape), 0) if axis not in axes]
        factors = a[:, 0].reshape(*(shape[axis] for axis in axes), -1), b.reshape(-1, *outputs)
        weights[path] = LowRank(weight, *jax.device_put(factors, replicated()))
    if tensors:
        raise CheckpointError(f"{export.source} adapts {min(tensors)}, which {base.source} lacks.")
    if parameters.MASK in weights:
        weights[parameters.MASK] = export.learnt_mask(weights[parameters.MASK])
    return export.with_draft_mlp(nest(weights))


def _module(base: Pretrained, name: str) -> str:
    return base.family.module_of(name.removesuffix(".weight"))


def _factor(base: Pretrained, name: str, factor: str) -> str:
    return f"base_model.model.{_module(base, name)}.lora_{factor}.weight"
