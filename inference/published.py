"""A model that has no workdir: an export, or any supported checkpoint."""

import functools
import os
import re
from typing import Any, NamedTuple

import jax
from kauldron import konfig

from ..common.errors import CheckpointError, UserError
from ..common.limits import MAX_INPUT_TOKENS
from ..common.phases import Phase
from ..common.storage.files import absolute, matching, reach
from ..common.storage.hub import at_revision, download, is_hub_id
from ..common.trees import Json, short_hash
from ..data.tokenizing.built_in import BUILT_IN
from ..model.backbone import Params
from ..model.checkpoints import adapter
from ..model.checkpoints.pretrained import Pretrained, in_8_bits, stored_weights
from ..model.checkpoints.tensors import as_path, read_json
from ..model.networks.transformer.masked import usual_canvas_size
from ..training.cfg import by_family, overrides, references
from ..training.cfg.recorded import Flags
from ..training.weights.placed_shapes import WeightShapes
from ..workdir import record
from ..workdir.record import Settings
from . import usage

ADAPTER_SETTINGS = "diffcanvas.json"
_MARKS = ("config.json", adapter.CONFIG, "_METADATA")  # The last is Orbax's.
_FAST = {"fuse_lora": True, "cache_opening": True}
_AUTOREGRESSIVE = {"autoregressive": {"sampler": {"class": "Autoregressive"}, **_FAST}}
_DIFFUSION = {"entropy_bound": {"sampler": {"class": "EntropyBound"}}}
# For an adapted decoder whose export names no sampler.
_ADAPTED = {
    "diffusion": {"sampler": {"class": "Confidence", "threshold": 0.95, "trial": 0.3}, **_FAST},
    **_AUTOREGRESSIVE,
    "speculative": {"sampler": {"class": "Speculative"}, **_FAST},
}
_BLOCKS = [f"{node}.canvas_size" for node in ("train_ds", "eval_ds", "model.objective")]
_LINKS = {
    "aux.data": ["train_ds.bagz_path", "eval_ds.bagz_path"],
    **{
        f"aux.{name}": [f"train_ds.{name}", f"eval_ds.{name}"]
        for name in ("tokenizer", "system_prompt", "template_variables")
    },
}


class _Usual(NamedTuple):
    """How a checkpoint is used, where it has no settings that say."""

    canvas_size: int
    slots: int
    evaluators: Json

    @classmethod
    def of(cls, checkpoint: Pretrained, *, is_export: bool) -> "_Usual":
        if sampler := checkpoint.family.sampler:
            own = {"diffusion": {"sampler": by_family.as_node(sampler), "fuse_lora": True}}
            return cls(usual_canvas_size(checkpoint.stated_backbone), 8, own)
        if not checkpoint.stated_config.shifted:
            return cls(256, 8, usage.as_config(_DIFFUSION, checkpoint.source))
        evaluators = _ADAPTED if is_export else _AUTOREGRESSIVE
        return cls(8, 16, usage.as_config(evaluators, checkpoint.source))


def is_folder(place: str) -> bool:
    """Whether a folder holds published weights, and not a run."""
    folder = reach(place)
    return any((folder / name).exists() for name in _MARKS) and not (folder / record.NAME).exists()


def is_on_hub(place: str) -> bool:
    """A workdir that is missing is not looked for there."""
    return is_hub_id(place) and not place.startswith("runs/")


class Published:
    """A folder or a Hub id, with a config that uses it."""

    def __init__(self, source: str) -> None:
        self.source, self._commit = source, None
        if is_hub_id(source):
            self._folder = as_path(download(source, [*_MARKS, ADAPTER_SETTINGS]))
            self._commit = self._folder.name
        else:
            self.source = absolute(source)
            self._folder = as_path(self.source)
        self._is_adapter = (self._folder / adapter.CONFIG).exists()
        fields: Json = {}
        if self._is_adapter:
            if not (self._folder / ADAPTER_SETTINGS).exists():
                raise CheckpointError(
                    f"{source} is an adapter that diffcanvas did not write. Merge it into its base."
                )
            fields = {"diffcanvas": read_json(self._folder / ADAPTER_SETTINGS)}
        elif (self._folder / "config.json").exists():
            fields = read_json(self._folder / "config.json")
        self._canvas = fields.get("canvas_length")
        self._settings: Json = fields.get("diffcanvas") or {}
        if not isinstance(self._settings, dict) or not isinstance(self.step, int):
            raise CheckpointError(f"The diffcanvas settings in {source} are damaged.")

    @property
    def step(self) -> int:
        return self._settings.get("step", 0)

    @functools.cached_property
    def home(self) -> str:
        """The folder for its results. Other weights under the same name get another."""
        files = [] if self._commit else sorted(matching(self._folder, "*.safetensors"))
        version = self._commit or [(x.length, x.mtime) for x in (path.stat() for path in files)]
        name = re.sub(r"[^\w.-]", "_", os.path.basename(self.source.rstrip("/")))
        return f"runs/checkpoints/{name}-{short_hash([self.source, version])}"

    def config(self, flags: Flags) -> konfig.ConfigDict:
        try:
            config, links = self._config(), dict(_LINKS)
            if config["model"]["backbone"].get("block_length"):  # One flag sets all of these.
                links["model.backbone.block_length"] = _BLOCKS
            cfg = references.from_settings(Settings(config=config, links=links, derived={}))
        except (AttributeError, TypeError) as error:
            raise CheckpointError(f"The settings in {self.source} are damaged ({error}).") from None
        overrides.apply_all(cfg, flags)
        if any(ds.prompt_template and ds.system_prompt for ds in (cfg.train_ds, cfg.eval_ds)):
            raise UserError(
                "An export has its run's prompt. Put a system turn in the conversation."
            )
        return cfg

    def weights(self, shapes: WeightShapes, base: Pretrained) -> Params:
        """Loads them in their stored type."""
        rounded = self._is_adapter and self._settings.get("base_dtype")
        described = in_8_bits(shapes.stored) if rounded else shapes.stored
        with Phase("loading the weights", len(stored_weights(described)), "tensors") as phase:
            params = base.load(described, lambda *_: phase.advance())
        if self._is_adapter:
            return adapter.read_adapter(Pretrained(self.source, self._commit), params, base)
        return base.with_draft_mlp(params)

    def _base(self) -> Json:
        """Returns the arguments of `Pretrained`."""
        if not self._is_adapter:
            return {"source": self.source, "commit": self._commit}
        fields = read_json(self._folder / adapter.CONFIG)
        return {
            "source": str(fields.get("base_model_name_or_path")),
            "commit": fields.get("revision"),
        }

    def _config(self) -> Json:
        base, own = self._base(), usage.as_config(self._settings, self.source)
        usage.as_config(base, self.source)  # It refuses fields that would name code.
        usual = _Usual.of(checkpoint := Pretrained(**base), is_export=bool(own))
        canvas = int(own.get("canvas_size") or self._canvas or usual.canvas_size)
        evaluators = own.get("evaluators") or usual.evaluators
        if (tokenizer := own.get("tokenizer")) not in BUILT_IN:
            tokenizer = at_revision(self.source, self._commit)
        aux = {
            "data": None,
            "tokenizer": tokenizer,
            "system_prompt": "",
            "template_variables": None,
        }
        prompt = own.get("prompt") and _call("data.tokenizing.template:Prompt", **own["prompt"])
        ds = _call(
            "data:CanvasDataset",
            bagz_path=None,
            batch_size=own.get("slots", usual.slots),
            prompt_len=own.get("prompt_len", MAX_INPUT_TOKENS),
            num_canvases=own.get("num_canvases"),
            canvas_size=canvas,
            prompt_template=prompt,
            special_tokens=own.get("special_tokens"),
            task=own.get("task") or _call("data.text:Text"),
            **{name: x for name, x in aux.items() if name != "data"},
        )
        backbone, objective = _model(checkpoint, base, own, ds)
        text_scorer = {"scorer": _call("evaluation:TextScorer")}
        evals = {
            name: _call("evaluation:Evaluator", **text_scorer | usage.evaluator_fields(each))
            for name, each in evaluators.items()
        }
        if (recorded := own.get("likelihood")) is not None:
            fields = {name: recorded[name] for name in usage.OF_LIKELIHOOD if name in recorded}
            evals["likelihood"] = _call("evaluation:Likelihood", **fields)
        return _call(
            "training:Trainer",
            workdir=self.home,
            seed=own.get("seed", 0),
            aux=aux,
            train_ds=ds | {"training": True},
            eval_ds=ds | {"training": False},
            model=_call(
                "training:DiffusionModel",
                backbone=backbone,
                objective=objective,
                pretrained=_call("model:Pretrained", **base),
            ),
            evals=evals,
            mesh=_call("model:Mesh"),
            sharding={
                "__qualname__": "kauldron.kd:sharding.ShardingStrategy",
                "params": {"__qualname__": "kauldron.kd:sharding.FSDPSharding"},
            },
            # Kauldron's trainer runs the evaluators, and cannot be built without these.
            num_train_steps=0,
            optimizer={"__qualname__": "optax:identity"},
        )


def _model(checkpoint: Pretrained, base: Json, own: Json, ds: Json) -> tuple[Json, Json]:
    """Returns the nodes of the backbone and the objective. `own` has an export's settings."""
    # bfloat16 would be no faster on a CPU, and its rounding often decides between tokens.
    dtype = own.get("dtype") or ("float32" if jax.default_backend() == "cpu" else "auto")
    if (family := checkpoint.family).objective:
        in_blocks = checkpoint.stated_backbone.abilities.block_length
        backbone = _call(
            "model:pretrained_backbone",
            **base,
            dtype=dtype,
            mask_token=own.get("noise", {}).get("mask_token"),
            block_length=ds["canvas_size"] if in_blocks else None,
        )
        return backbone, by_family.objective_node(family, ds["canvas_size"], ds["num_canvases"])
    is_decoder = checkpoint.stated_config.shifted
    backbone = _call(
        "model:Gemma",
        config=_call("model:pretrained_config", **base),
        dtype=dtype,
        self_conditioning=own.get("self_conditioning", not is_decoder),
        draft_mlp=own.get("draft_mlp"),
    )
    noise = own.get("noise") or _call(f"model:{'Masking' if is_decoder else 'Uniform'}Noise")
    return backbone, _call("model:Denoising", noise=noise, num_canvases=ds["num_canvases"])


def _call(target: str, /, **fields: Any) -> Json:
    return fields | {"__qualname__": f"diffcanvas.{target}"}
