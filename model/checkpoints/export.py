"""Writing weights as a Hub-format folder that `transformers` loads."""

import collections
import json
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from ...common.storage import checksums
from ...common.trees import flatten
from .. import lora
from ..backbone import Params
from ..families import diffusion_gemma
from ..networks.transformer import draft_mlp, parameters
from ..networks.transformer.config import GemmaConfig
from ..ops.projection import LowRank
from ..ops.quantized import widen
from .pretrained import DRAFT_FILE, MASK_FILE, Pretrained
from .tensors import INDEX, Safetensors, as_path, read_json

if TYPE_CHECKING:
    from etils import epath

FORMAT_VERSION = 1
_METADATA = {"format": "pt", "diffcanvas_format_version": str(FORMAT_VERSION)}
_SHARD_BYTES = 4 * 2**30


def write_hub_folder(
    out: pathlib.Path,
    config: GemmaConfig,
    params: Params,
    *,
    base: Pretrained | None = None,
    dtype: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Writes the weights with any LoRA merged. Without a `base`, the folder is a DiffusionGemma.

    Tensors that `params` lacks, such as the vision tower, are copied from `base`. All tensors keep
    their dtype in `base`, unless `dtype` is given. Quantized weights are written dequantized.

    Args:
      settings: further fields of `config.json`.
    """
    out.mkdir(parents=True, exist_ok=True)
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        write_tensors(out / f"part-{len(shards)}", pending)
        shards.append(list(pending))
        pending.clear()

    for name, tensor in _tensors(params, base, narrow=not dtype):
        if sum(x.nbytes for x in pending.values()) > _SHARD_BYTES:
            flush()
        pending[name] = tensor.astype(jnp.dtype(dtype)) if dtype else tensor
        total += pending[name].nbytes
    flush()
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        shard = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (out / f"part-{index}").rename(out / shard)
        weight_map |= dict.fromkeys(names, shard)

    hub_config = None
    for path in base.folder.iterdir() if base else ():
        if path.name == "config.json":
            hub_config = json.loads(path.read_text())
        elif path.name != INDEX and path.name.endswith((".json", ".model", ".jinja", "merges.txt")):
            (out / path.name).write_bytes(path.read_bytes())
    if base:
        _copy_code(base.folder, out)
    hub_config = hub_config or diffusion_gemma.format_config(config)
    if dtype and "torch_dtype" in hub_config:  # Its name in `transformers` 4.
        hub_config["torch_dtype"] = dtype
    if base and base.stores_tied_readout and not config.tie_embeddings:
        for fields in (hub_config, hub_config.get("text_config", {})):
            fields["tie_word_embeddings"] = False  # Other loaders would take the config's word.
    hub_config |= ({"dtype": dtype} if dtype else {}) | dict(settings or {})
    for name in hub_config.keys() & {"block_length", "block_size"}:  # A block-causal model's.
        hub_config[name] = hub_config.get("canvas_length", hub_config[name])
    (out / "config.json").write_text(json.dumps(hub_config, indent=2))
    metadata = {"total_size": total, "diffcanvas_format_version": FORMAT_VERSION}
    (out / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2))
    write_additions_and_checksums(out, params)


def _copy_code(base: "epath.Path", out: pathlib.Path) -> None:
    """Copies the modules that the base's `auto_map`s name, and those that they import.

    The family's own loader needs them. Any other script in the folder is none of the export's.
    """
    paths = [base / "config.json", base / "tokenizer_config.json"]
    maps = [read_json(path).get("auto_map") for path in paths if path.exists()]
    modules = re.findall(r'"(\w+)\.\w+"', json.dumps(maps))
    while modules:
        name = f"{modules.pop()}.py"
        if (base / name).exists() and not (out / name).exists():
            (out / name).write_bytes(code := (base / name).read_bytes())
            modules += map(bytes.decode, re.findall(rb"(?m)^\s*from \.(\w+) import", code))


def write_tensors(path: pathlib.Path, tensors: dict[str, np.ndarray]) -> None:
    """The library's file would be readable by its owner alone. This one has the usual mode."""
    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file(tensors, path, _METADATA)
    path.chmod(mode)


def write_additions_and_checksums(out: pathlib.Path, params: Params) -> None:
    """The checksums cover every file with weights. They leave out settings, which users edit."""
    if (mask := flatten(params).get(parameters.MASK)) is not None:
        (out / MASK_FILE).write_text(json.dumps(np.asarray(mask).tolist()))
    if own := {path: x for path, x in flatten(params).items() if draft_mlp.owns(path)}:
        arrays: Any = {path: np.asarray(x, np.float32) for path, x in own.items()}
        np.savez(out / DRAFT_FILE, **arrays)
    checksums.write(as_path(out), (".safetensors", MASK_FILE, DRAFT_FILE))


def _tensors(
    params: Params, base: Pretrained | None, *, narrow: bool
) -> Iterator[tuple[str, np.ndarray]]:
    storage = base.hub_storage if base else diffusion_gemma.FAMILY.storage
    written: set[str] = set()
    parts = collections.defaultdict[str, dict[int, np.ndarray]](dict)  # Packed ones, by first row.
    weights = {p: x for p, x in flatten(params).items() if not draft_mlp.serves_only_drafts(p)}
    if base and base.stores_tied_readout:  # Copied from the base, it would be the untrained one.
        weights.setdefault(parameters.OUTPUT_TABLE, weights[parameters.INPUT_TABLE])
    for path, weight in weights.items():
        axes = parameters.input_axes(path)
        weight = lora.fuse(weight, axes) if isinstance(weight, LowRank) else widen(weight, axes)
        weight = np.asarray(weight)
        if base and narrow:
            weight = weight.astype(base.stored_dtype(path, weight.ndim))
        own = storage(path, weight.ndim)
        written.update(own.names)
        for name, first, part in zip(own.names, own.first_rows, own.to_stored(weight), strict=True):
            if not own.packed:
                yield name, part
                continue
            parts[name][first] = part
            if sum(map(len, parts[name].values())) == own.packed.rows:
                yield name, np.concatenate([x for _, x in sorted(parts.pop(name).items())])
    if base and isinstance(base.tensors, Safetensors):
        for name in sorted(base.tensors.index.keys() - written):
            info = base.tensors.index[name]
            base.tensors.fill(name, 0, rows := np.empty((info.rows, *info.shape[1:]), info.dtype))
            yield name, rows.reshape(info.shape)
