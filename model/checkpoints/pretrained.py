"""Pretrained weights, from the Hub, a Hub-format folder or an Orbax checkpoint."""

import dataclasses
import functools
import io
import zipfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ...common.errors import CheckpointError, UserError
from ...common.special_tokens import SpecialTokens
from ...common.storage.hub import at_revision, download, is_hub_id
from ...common.trees import flatten, nest
from .. import families
from ..backbone import Params
from ..families import diffusion_gemma
from ..families.family import Family, Release, Storage
from ..lora import is_added
from ..networks.transformer import draft_mlp, parameters
from ..networks.transformer.config import GemmaConfig
from ..networks.transformer.gemma import Gemma
from ..networks.transformer.masked import MaskedTransformer
from ..networks.transformer.stack import Transformer
from ..ops.projection import part_specs, shape_of
from ..ops.quantized import Quantized, quantize_weight, quantized_axes
from ..sharding import AXIS, device_mesh, replicated
from .orbax import Orbax
from .reading import shard_reader
from .tensors import Safetensors, Tensors, as_path, read_json

if TYPE_CHECKING:
    from etils import epath

# Other loaders reject extra tensors, and some read every safetensors file in the folder.
MASK_FILE, DRAFT_FILE = "diffcanvas_mask.json", "diffcanvas_draft.npz"

type Watch = Callable[[str, jax.Array], None]


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A lazily opened checkpoint. The shapes of a known release are available without a download.

    Attributes:
      source: a folder, or a Hub id that may end in `@revision`. An Orbax folder does not name its
        model, so it is read as DiffusionGemma 26B unless it holds a Hub-format `config.json`.
      commit: the Hub commit to read. A resumed run sets this to the commit that it began with.
      may_untie: if the config ties the readout to the embedding table but the files hold a
        different readout, use that, as `transformers` does. Older PEFT merges are such folders.
    """

    source: str
    commit: str | None = None
    may_untie: bool = dataclasses.field(default=True, repr=False)

    @property
    def revision(self) -> str | None:
        """The commit that all of a Hub id's files come from. A folder has none."""
        return self._config_folder.name if is_hub_id(self.source) else None

    @functools.cached_property
    def folder(self) -> "epath.Path":
        # An export copies the code that a checkpoint comes with. Nothing here runs it.
        kinds = ["*.json", "*.safetensors", "*.model", "*.jinja", "*.py", "merges.txt", DRAFT_FILE]
        return self._fetch(kinds, self.revision)

    @property
    def family(self) -> Family:
        return self._identified[0]

    @property
    def stated_backbone(self) -> Transformer:
        """What `config.json` says, for which no weights are fetched."""
        return self._identified[1]

    @property
    def stated_config(self) -> GemmaConfig:
        return self.stated_backbone.config

    def backbone(self, **settings: Any) -> Transformer:
        """Returns its family's backbone, with those of the `settings` that are not None."""
        stated = self.stated_backbone
        given = {name: value for name, value in settings.items() if value is not None}
        if unknown := given.keys() - {field.name for field in dataclasses.fields(stated)}:
            raise UserError(f"A {self.family.model_type} checkpoint takes no {min(unknown)}.")
        built = dataclasses.replace(stated, config=self.config, **given)
        if not isinstance(built, MaskedTransformer) or built.mask_token is not None:
            return built
        if (mask := self._tokenizer_id("mask")) is None:
            raise CheckpointError(
                f"{self.source} names no mask token, in its config.json or its tokenizer. Give the "
                "id as --cfg.model.backbone.mask_token=ID, or to from_pretrained as mask_token."
            )
        return dataclasses.replace(built, mask_token=mask)

    @functools.cached_property
    def config(self) -> GemmaConfig:
        config = self.stated_config
        if self.may_untie and self.stores_tied_readout:
            tables = (parameters.INPUT_TABLE, parameters.OUTPUT_TABLE)
            if not self.tensors.are_equal(*(self.storage(path, 2).names[0] for path in tables)):
                return dataclasses.replace(config, tie_embeddings=False)
        return config

    @property
    def special_tokens(self) -> SpecialTokens | None:
        """The special token ids, for a model that is used without its tokenizer."""
        if self.family.special_tokens:
            return self.family.special_tokens
        fields = read_json(self._config_folder / "config.json")
        bos, eos, pad = (fields.get(f"{role}_token_id") for role in ("bos", "eos", "pad"))
        eos = self._tokenizer_id("eos") if eos is None else eos
        if not (stops := tuple(eos) if isinstance(eos, list) else () if eos is None else (eos,)):
            return None
        pad = stops[0] if pad is None else pad
        return SpecialTokens(bos=bos, eos=stops[0], pad=pad, mask=None, stop_tokens=stops)

    @functools.cached_property
    def tensors(self) -> Tensors:
        return (Orbax if (self.folder / "_METADATA").exists() else Safetensors)(self.folder)

    @property
    def stores_tied_readout(self) -> bool:
        """Whether it holds a readout although `config.json` ties that, as Qwen 3 does."""
        stated = self.stated_config
        if stated.denoiser_weights or not stated.tie_embeddings:
            return False
        return self.hub_storage(parameters.OUTPUT_TABLE, 2).names[0] in self.tensors.index

    def hub_storage(self, path: str, ndim: int) -> Storage:
        """`transformers` writes either a family's published names, or those of its modules."""
        storage = self.family.storage(path, ndim)
        others = tuple(map(self.family.module_of, storage.names))
        is_renamed = others != storage.names and others[0] in self.tensors.index
        return dataclasses.replace(storage, names=others) if is_renamed else storage

    def storage(self, path: str, ndim: int) -> Storage:
        if self._release:
            return self._release.storage(path, ndim)
        if isinstance(self.tensors, Safetensors):
            return self.hub_storage(path, ndim)
        if (name := path.removesuffix("/w")) in self.tensors.index:  # Saved under our own names.
            return Storage((name,), tuple(range(ndim)))
        if self.family.orbax_storage is None:
            raise CheckpointError(f"{self.family.model_type} is read from safetensors, not Orbax.")
        return self.family.orbax_storage(path, ndim)

    def stored_dtype(self, path: str, ndim: int) -> np.dtype:
        return self.tensors.info(self.storage(path, ndim).names[0]).dtype

    def describe(self, shapes: Params) -> Params:
        """Returns each weight's shape with its stored dtype and a sharding. It reads no weights.

        A weight that is sharded in `shapes` stays sharded. The shards follow the stored rows if
        those divide evenly, so that each device reads only its own bytes.
        """
        described, mesh = {}, device_mesh()
        for path, leaf in flatten(shapes).items():
            if is_added(path):
                described[path] = leaf.update(sharding=replicated())
                continue
            storage, release = self.storage(path, leaf.ndim), self._release
            dtype = jnp.dtype(release.dtype) if release else self.stored_dtype(path, leaf.ndim)
            axes = [storage.row_axis, *np.argsort(leaf.shape)[::-1]]
            even = [axis for axis in axes if leaf.shape[axis] % mesh.size == 0]
            split = even and leaf.sharding and not leaf.sharding.is_fully_replicated
            spec = PartitionSpec(*[None] * even[0], AXIS) if split else PartitionSpec()
            sharding = NamedSharding(mesh, spec)
            described[path] = jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)
        return nest(described)

    def check(self, described: Params) -> None:
        """Raises if a weight is missing or has the wrong shape. It reads no weights."""
        for path, leaf in stored_weights(described).items():
            storage = self.storage(path, len(shape := shape_of(leaf)))
            for name in storage.names:
                found, expected = self.tensors.info(name).shape, storage.stored_shape(shape)
                if found != expected:
                    raise CheckpointError(
                        f"{name} in {self.folder} has shape {found}; its config needs {expected}."
                    )

    def verify(self) -> None:
        """Raises if an export's weights do not match their checksums."""
        from ...common.storage import checksums

        try:
            checksums.verify(self.folder)
        except checksums.DamagedError as error:
            raise CheckpointError(
                f"{error} Copy or export it again. If you changed it on purpose, remove its "
                f"{checksums.NAME}."
            ) from None

    def load(self, described: Params, watch: Watch | None = None) -> Params:
        """Reads the weights that `describe` lists, after checking every one of them.

        Args:
          watch: a callback that gets each stored weight's path and values, before quantization.
        """
        self.check(described)
        self.verify()
        stored = stored_weights(described)
        weights = {path: self._load(path, leaf, watch) for path, leaf in stored.items()}
        if mask := flatten(described).get(parameters.MASK):
            weights[parameters.MASK] = self._mask(weights[parameters.INPUT_TABLE], mask)
        for path, leaf in flatten(described).items():
            if path not in weights:
                weights[path] = jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
        return nest(weights)

    @property
    def draft_mlp_width(self) -> int | None:
        """That of a distilled export. Other checkpoints have none."""
        return next((x.shape[-2] for x in self._draft_weights.values()), None)

    def with_draft_mlp(self, params: Params) -> Params:
        """Gives loaded weights this export's `draft_mlp`. `load` leaves that at zero."""
        weights = flatten(params)
        if not (own := {path: x for path, x in weights.items() if draft_mlp.owns(path)}):
            return params
        stored = self._draft_weights
        if {p: x.shape for p, x in stored.items()} != {p: x.shape for p, x in own.items()}:
            raise CheckpointError(f"{self.folder / DRAFT_FILE} is missing, or is another model's.")
        for path, x in own.items():
            values = stored[path].astype(x.dtype)
            weights[path] = jax.make_array_from_callback(x.shape, x.sharding, values.__getitem__)
        return nest(weights)

    @functools.cached_property
    def _draft_weights(self) -> dict[str, np.ndarray]:
        if not (path := self.folder / DRAFT_FILE).exists():
            return {}
        try:
            return dict(np.load(io.BytesIO(path.read_bytes())))
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise CheckpointError(
                f"{path} is damaged ({error}). Copy or export it again."
            ) from None

    def _tokenizer_id(self, role: str) -> int | None:
        """Finds the token that the tokenizer's files name for a role, such as "mask"."""
        names = ("tokenizer_config", "special_tokens_map", "added_tokens", "tokenizer")
        folder = self._fetch([f"{name}.json" for name in names], self.revision)
        settings, roles, added, tokenizer = (
            read_json(path) if (path := folder / f"{name}.json").exists() else {} for name in names
        )
        ids = added | {each["content"]: each["id"] for each in tokenizer.get("added_tokens", ())}
        ids |= {x["content"]: int(i) for i, x in settings.get("added_tokens_decoder", {}).items()}
        token: Any = settings.get(f"{role}_token") or roles.get(f"{role}_token")
        return ids.get(token["content"] if isinstance(token, dict) else token)

    def _mask(self, table: jax.Array, described: jax.ShapeDtypeStruct) -> jax.Array:
        """Loads an export's learned mask embedding. Other checkpoints get the mean embedding."""
        if not (self.folder / MASK_FILE).exists():
            if "diffcanvas" in read_json(self.folder / "config.json"):
                raise CheckpointError(
                    f"{self.folder} is an export, and its {MASK_FILE} is missing. Copy or export "
                    "it again."
                )
            mean = functools.partial(jnp.mean, axis=0, dtype=described.dtype)
            return jax.jit(mean, out_shardings=described.sharding)(table)
        return self.learnt_mask(described)

    def learnt_mask(self, described: Any) -> jax.Array:
        """Reads an export's mask embedding, with the type and placement of `described`."""
        learnt = np.asarray(read_json(path := self.folder / MASK_FILE), described.dtype)
        if learnt.shape != described.shape:
            raise CheckpointError(f"{path} must list {described.size} numbers.")
        return jax.make_array_from_callback(learnt.shape, described.sharding, learnt.__getitem__)

    def _load(self, path: str, leaf: Any, watch: Watch | None) -> Any:
        if isinstance(leaf, Quantized):  # Only this one tensor is ever held in its stored type.
            stored = self.stored_dtype(path, leaf.values.ndim)
            wide = self._load(path, leaf.values.update(dtype=stored), watch)  # type: ignore[attr-defined]
            shardings = jax.tree.map(lambda x: x.sharding, leaf)
            narrow = jax.jit(quantize_weight, static_argnums=(1, 2), out_shardings=shardings)
            return jax.block_until_ready(narrow(wide, parameters.input_axes(path), "int8"))
        read = shard_reader(self.tensors, self.storage(path, leaf.ndim), leaf.shape, leaf.dtype)
        weight = jax.make_array_from_callback(leaf.shape, leaf.sharding, read).block_until_ready()
        if watch:
            watch(path, weight)
        return weight

    @functools.cached_property
    def _release(self) -> Release | None:
        return self.family.releases.get(self.source.partition("@")[0])

    @functools.cached_property
    def _identified(self) -> tuple[Family, Transformer]:
        for family in families.known():
            if release := family.releases.get(self.source.partition("@")[0]):
                return family, release.backbone
        path = self._config_folder / "config.json"
        if not path.exists() and (path.parent / "_METADATA").exists():
            return diffusion_gemma.FAMILY, diffusion_gemma.BACKBONE_26B
        fields = read_json(path)
        family = families.of_type(fields.get("model_type"), str(path))
        try:
            built = family.parse_config(fields, str(path))
        except (TypeError, AttributeError, ZeroDivisionError) as error:
            raise CheckpointError(f"{path} has a value of the wrong kind ({error}).") from None
        backbone = Gemma(config=built) if isinstance(built, GemmaConfig) else built
        storage = family.adjust_storage(family.storage, backbone.config)
        return dataclasses.replace(family, storage=storage), backbone

    @functools.cached_property
    def _config_folder(self) -> "epath.Path":
        return self._fetch(["config.json"], self.commit)

    def _fetch(self, patterns: list[str], commit: str | None) -> "epath.Path":
        if is_hub_id(self.source):
            return as_path(download(at_revision(self.source, commit), patterns))
        if not (folder := as_path(self.source)).is_dir():
            raise CheckpointError(f"There is no checkpoint folder at {self.source}.")
        return folder


@dataclasses.dataclass(frozen=True)
class Unfetched(Pretrained):
    """A checkpoint for planning a job. It takes the dtype from `config.json`, not the weights."""

    @functools.cached_property
    def _release(self) -> Release:
        if release := self.family.releases.get(self.source.partition("@")[0]):
            return release
        fields = read_json(self._config_folder / "config.json")
        dtype = fields.get("dtype") or fields.get("torch_dtype") or "float32"
        return Release(self.stated_backbone, dtype, self.family.storage)


def stored_weights(described: Params) -> dict[str, Any]:
    return {path: leaf for path, leaf in flatten(described).items() if not is_added(path)}


def in_8_bits(described: Params) -> Params:
    """Changes the output of `describe` so that `load` quantizes projections and experts to int8."""

    def narrow(path: str, leaf: jax.ShapeDtypeStruct) -> Any:
        if is_added(path) or not (axes := quantized_axes(path, parameters.input_axes)):
            return leaf
        parts = jax.eval_shape(lambda w: quantize_weight(w, axes, "int8"), leaf)
        return jax.tree.map(
            lambda part, spec: part.update(sharding=NamedSharding(leaf.sharding.mesh, spec)),
            parts,
            part_specs(parts, leaf.sharding.spec, axes),
        )

    return nest({path: narrow(path, leaf) for path, leaf in flatten(described).items()})


def pretrained_config(
    source: str, commit: str | None = None, may_untie: bool = True
) -> GemmaConfig:
    """Returns the config for a `Gemma` that runs a checkpoint. `Pretrained` has the arguments."""
    checkpoint = Pretrained(source, commit, may_untie)
    if not isinstance(checkpoint.stated_backbone, Gemma):
        raise CheckpointError(
            f"{source} is a masked diffusion model ({checkpoint.family.model_type}), and has no "
            "causal encoder to adapt or pretrain. Fine-tune it with configs/text.py. In a config "
            "of your own, model.pretrained_backbone builds it."
        )
    return checkpoint.config


def pretrained_backbone(
    source: str,
    commit: str | None = None,
    may_untie: bool = True,
    *,
    dtype: str = "float32",
    remat: bool = False,
    remat_matmuls: bool = True,
    mask_token: int | None = None,
    block_length: int | None = None,
) -> Transformer:
    """Returns the backbone that a checkpoint's family builds. Its class explains the settings."""
    return Pretrained(source, commit, may_untie).backbone(
        dtype=dtype,
        remat=remat,
        remat_matmuls=remat_matmuls,
        mask_token=mask_token,
        block_length=block_length,
    )
