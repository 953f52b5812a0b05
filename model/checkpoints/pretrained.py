"""Pretrained DiffusionGemma weights, from the Hub, a Hub-format folder or an Orbax checkpoint."""

import dataclasses
import functools
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

from ...common.errors import UserError
from ...common.hub import download, is_hub_id
from ...common.limits import MAX_INPUT_TOKENS, check_length
from ..backbone import Params
from ..families import diffusion_gemma
from ..families.diffusion_gemma import Storage
from ..networks.transformer import parameters
from ..networks.transformer.config import DIFFUSION_GEMMA_26B, GemmaConfig
from ..networks.transformer.gemma import Gemma
from ..objectives.denoising import prompt_lengths
from ..ops.projection import flatten, nest
from ..sharding import AXIS, device_mesh
from .tensors import CheckpointError, Orbax, Safetensors, Tensors, read_json

HUB_26B = "google/diffusiongemma-26B-A4B-it"
ORBAX_26B = "gs://gemma-data/checkpoints/diffusiongemma-26B-A4B-it"


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A checkpoint. Nothing is opened until it is needed, and the 26B shapes need no download.

    An Orbax folder is taken for the 26B model unless it holds a Hub-format `config.json`.
    """

    source: str

    @functools.cached_property
    def folder(self) -> epath.Path:
        return self._fetch(["*.json", "*.safetensors", "*.model", "*.jinja"])

    @functools.cached_property
    def config(self) -> GemmaConfig:
        if self.source in (HUB_26B, ORBAX_26B):
            return DIFFUSION_GEMMA_26B
        path = self._fetch(["config.json"]) / "config.json"
        if not path.exists() and (path.parent / "_METADATA").exists():
            return DIFFUSION_GEMMA_26B
        return diffusion_gemma.parse_config(read_json(path), str(path))

    @functools.cached_property
    def tensors(self) -> Tensors:
        return (Orbax if (self.folder / "_METADATA").exists() else Safetensors)(self.folder)

    def storage(self, path: str, ndim: int) -> Storage:
        if self.source == HUB_26B or (
            self.source != ORBAX_26B and isinstance(self.tensors, Safetensors)
        ):
            return diffusion_gemma.storage(path, ndim)
        # The `gemma` package has one scale for both roles.
        name = path.removesuffix("/w")
        if self.source == ORBAX_26B or name not in self.tensors.index:
            name = name.replace("encoder_skip_scale", "skip_scale")
        return Storage((name,), tuple(range(ndim)))

    def describe(self, shapes: Params) -> Params:
        """The stored dtype and the placement of each weight, with no weight read.

        A weight that `shapes` shards stays sharded, but along the stored rows if they divide, so
        that a device reads only its own bytes.
        """
        described, mesh = {}, device_mesh()
        for path, leaf in flatten(shapes).items():
            storage = self.storage(path, leaf.ndim)
            released = self.source in (HUB_26B, ORBAX_26B)
            dtype = jnp.dtype("bfloat16") if released else self.tensors.info(storage.names[0]).dtype
            axes = [storage.row_axis, *np.argsort(leaf.shape)[::-1]]
            even = [axis for axis in axes if leaf.shape[axis] % mesh.size == 0]
            split = even and leaf.sharding and not leaf.sharding.is_fully_replicated
            spec = PartitionSpec(*[None] * even[0], AXIS) if split else PartitionSpec()
            sharding = NamedSharding(mesh, spec)
            described[path] = jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)
        return nest(described)

    def load(self, described: Params) -> Params:
        """Reads the weights that `describe` lists, after checking every one of them."""
        leaves = flatten(described)
        for path, leaf in leaves.items():
            storage = self.storage(path, leaf.ndim)
            for name in storage.names:
                found, expected = self.tensors.info(name).shape, storage.stored_shape(leaf.shape)
                if found != expected:
                    raise CheckpointError(
                        f"{name} in {self.folder} has shape {found}; its config needs {expected}."
                    )
        return nest({path: self._load(path, leaf) for path, leaf in leaves.items()})

    def _load(self, path: str, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        read = functools.partial(self.read_slice, path, leaf.shape, leaf.dtype)
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, read).block_until_ready()

    def read_slice(
        self, path: str, shape: tuple[int, ...], dtype: Any, index: tuple[slice, ...]
    ) -> np.ndarray:
        """One device's part of a weight, in our layout, read a few MiB at a time."""
        storage = self.storage(path, len(shape))
        spans = [range(size)[part] for size, part in zip(shape, index, strict=True)]
        out = _aligned_empty([len(span) for span in spans], dtype)
        names = storage.names[index[0]] if storage.stacked else storage.names
        split = storage.split_shape(shape)
        rows, *others = (spans[storage.stacked + axis] for axis in np.argsort(storage.axes))
        columns = tuple(slice(span.start, span.stop) for span in others)
        for name, part in zip(names, out if storage.stacked else [out], strict=True):
            target = part.transpose(np.argsort(storage.axes))
            if storage.joined == 0:  # A few heads, each of which spans many stored rows.
                for row, head in zip(rows, target, strict=True):
                    blocks = self.tensors.blocks(name, row * split[1], (row + 1) * split[1])
                    head[...] = np.concatenate(list(blocks))[columns]
                continue
            for block in self.tensors.blocks(name, rows.start, rows.stop):
                target[: len(block)] = block.reshape(-1, *split[1:])[:, *columns]
                target = target[len(block) :]
        return out

    def _fetch(self, patterns: list[str]) -> epath.Path:
        if is_hub_id(self.source):
            return epath.Path(download(self.source, patterns))
        if not epath.Path(self.source).is_dir():
            raise CheckpointError(f"There is no checkpoint folder at {self.source}.")
        return epath.Path(self.source)


def _aligned_empty(shape: list[int], dtype: Any) -> np.ndarray:
    """On a CPU, JAX adopts a buffer on a 64-byte boundary and copies any other."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def pretrained_config(source: str) -> GemmaConfig:
    return Pretrained(source).config


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A backbone with its weights."""

    backbone: Gemma = dataclasses.field(metadata={"static": True})
    params: Params = dataclasses.field(repr=False)

    def denoise(
        self, prompt: Any, canvas: Any, self_conditioning_logits: Any | None = None
    ) -> jax.Array:
        """`[batch, canvas, vocab]` logits, for right-padded prompts and a noisy canvas each."""
        prompt, canvas = np.asarray(prompt), np.asarray(canvas)
        if prompt.ndim != 2 or canvas.ndim != 2 or len(prompt) != len(canvas):
            raise UserError(
                f"Expected [B, P] and [B, L] tokens, got {prompt.shape}, {canvas.shape}."
            )
        for tokens in (prompt, canvas):
            if tokens.min() < 0 or tokens.max() >= self.backbone.vocab_size:
                raise UserError(f"Tokens must lie in 0 to {self.backbone.vocab_size - 1}.")
        count = prompt_lengths(prompt)
        for row, length in enumerate(count.tolist()):
            check_length(f"denoise(), row {row}", "prompt", length, MAX_INPUT_TOKENS)
        return self._denoise(prompt, count, canvas, self_conditioning_logits)

    @jax.jit
    def _denoise(
        self, prompt: jax.Array, count: jax.Array, canvas: jax.Array, logits: jax.Array | None
    ) -> jax.Array:
        cache = self.backbone.encode(self.params, prompt, count)[1]
        readout, state = self.backbone.readout(self.params), self.backbone.start(*canvas.shape)
        if logits is not None:
            expected = jax.nn.softmax(logits.astype(jnp.float32)) @ readout.table
            state = self.backbone.feed_back(state, expected)
        return readout.logits(self.backbone.denoise(self.params, canvas, cache, state).hidden)


def from_pretrained(folder_or_hub_id: str | os.PathLike[str], *, dtype: str = "float32") -> Model:
    """Weights keep their stored type, bit for bit; `dtype` is that of the arithmetic."""
    checkpoint = Pretrained(os.fspath(folder_or_hub_id))
    shapes = parameters.shapes(checkpoint.config)
    split = NamedSharding(device_mesh(), PartitionSpec(AXIS))  # `describe` chooses the axis.
    wanted = nest(
        {
            path: jax.ShapeDtypeStruct(shape, dtype, sharding=split if len(shape) > 1 else None)
            for path, shape in shapes.items()
        }
    )
    params = checkpoint.load(checkpoint.describe(wanted))
    return Model(Gemma(config=checkpoint.config, dtype=dtype), params)
