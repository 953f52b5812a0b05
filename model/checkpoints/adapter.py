"""Writing a LoRA in the format that PEFT loads."""

import json
import pathlib

import numpy as np

from ...common.errors import UserError
from ...common.trees import flatten
from ..backbone import Params
from ..networks.transformer import parameters
from ..ops.projection import LowRank
from .export import write_mask_and_checksums, write_tensors
from .pretrained import Pretrained


def write_adapter(out: pathlib.Path, params: Params, base: Pretrained) -> None:
    """Writes a PEFT adapter. Stacked projections, such as keys and values, share their `lora_A`."""
    if not base.config.autoregressive:
        raise UserError(
            "--adapter needs an autoregressive base. In transformers, DiffusionGemma's encoder and "
            "denoiser are separate modules, and here they share one LoRA. Export without it."
        )
    tensors, modules, rank = {}, [], 0
    for path, weight in flatten(params).items():
        if not isinstance(weight, LowRank):
            continue
        if weight.a.ndim > len(parameters.input_axes(path)) + 1:
            raise UserError("--adapter cannot write a LoRA on the experts. Export without it.")
        names, rank = base.storage(path, 0).names, weight.a.shape[-1]
        a = np.asarray(weight.a, np.float32).reshape(-1, rank)
        b = np.asarray(weight.b, np.float32).reshape(rank, len(names), -1)
        for index, name in enumerate(names):
            modules.append(module := base.family.module_of(name.removesuffix(".weight")))
            for factor, matrix in (("A", a.T), ("B", b[:, index].T)):
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = matrix.copy()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.source.partition("@")[0] if base.revision else base.source,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": rank,  # PEFT scales by their ratio.
        "target_modules": modules,
    }
    out.mkdir(parents=True, exist_ok=True)
    write_tensors(out / "adapter_model.safetensors", tensors)
    (out / "adapter_config.json").write_text(json.dumps(config, indent=2))
    write_mask_and_checksums(out, params)
