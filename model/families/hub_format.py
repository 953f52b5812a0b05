"""What the decoders of `transformers` have in common: fields of `config.json`, and tensor names."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from ...common.errors import CheckpointError
from ..networks.transformer.parameters import OUTPUT_TABLE
from ..ops.layers import RopeScaling
from .family import Storage

LAYER_TYPES = {"L": "sliding_attention", "G": "full_attention"}
SIZES = {
    "num_embed": "vocab_size",
    "embed_dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
    "head_dim": "head_dim",
    "num_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


class Fields(dict[str, Any]):
    """The text model's part of a `config.json`. `transformers` may leave defaults out of it."""

    def __init__(self, hub: dict[str, Any], source: str, **defaults: Any) -> None:
        outer = {name: hub[name] for name in ("tie_word_embeddings",) if name in hub}
        given = hub.get("text_config", hub) | outer
        super().__init__({"rms_norm_eps": 1e-6} | defaults)
        self.update({name: value for name, value in given.items() if value is not None})
        self.source, self.given = source, given
        self._prefix = "text_config." if "text_config" in hub else ""
        if hub.get("quantization_config"):
            raise self.refusal("a quantization_config")

    def __missing__(self, name: str) -> Any:
        raise CheckpointError(f"{self.source} lacks {self._prefix}{name}.")

    def refusal(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self.source} has {what}, which diffcanvas does not support.")

    def only(self, **allowed: Any) -> None:
        """Refuses any other value of these fields, which would change the arithmetic."""
        for name, value in allowed.items():
            if self.get(name, value) != value:
                raise self.refusal(f"{name}={self[name]!r}")

    def if_absent(self, **defaults: Any) -> None:
        """Sets defaults that a `null` in the file does not take."""
        self.update({name: value for name, value in defaults.items() if name not in self.given})

    def sizes(self) -> dict[str, Any]:
        self.setdefault("num_key_value_heads", self["num_attention_heads"])
        self.setdefault("head_dim", self["hidden_size"] // max(1, self["num_attention_heads"]))
        return {ours: self[theirs] for ours, theirs in SIZES.items()}

    def activation(self, name: str) -> str:
        if self[name] not in _ACTIVATIONS:
            raise self.refusal(f"{name}={self[name]!r}")
        return _ACTIVATIONS[self[name]]

    def attention_types(self, default: str) -> str:
        """Returns L or G for each layer. Without `layer_types`, it repeats `default`."""
        count, letters = self["num_hidden_layers"], {v: k for k, v in LAYER_TYPES.items()}
        if not (listed := self.get("layer_types")):
            return (default * count)[:count]
        if len(listed) != count or set(listed) - letters.keys():
            raise self.refusal(f"{count} layers with layer_types={listed!r}")
        return "".join(letters[kind] for kind in listed)

    def block_length(self, default: int) -> int:
        """A block-causal model's. An export gives its run's as `canvas_length`."""
        names = ("canvas_length", "block_length", "block_size")
        return next((self[name] for name in names if name in self), default)

    def rope(self, kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns our config fields for the rotary positions of `local` or `global` layers."""
        rope = Fields(dict(settings), f"The rotary settings in {self.source}")
        rule = rope.get("rope_type", rope.get("type", "default"))
        proportion, factor = rope.get("partial_rotary_factor", 1.0), rope.get("factor", 1)
        fields = {
            f"{kind}_base_frequency": rope["rope_theta"],
            f"{kind}_rope_proportion": proportion,
        }
        if (rule == "default" and proportion == 1) or (rule == "proportional" and factor == 1):
            return fields
        if rule not in ("linear", "llama3") or proportion != 1 or kind == "local":
            raise self.refusal(f"the rotary settings {dict(settings)}")
        wavelengths = None
        if rule == "llama3":
            length = rope["original_max_position_embeddings"]
            wavelengths = (length / rope["high_freq_factor"], length / rope["low_freq_factor"])
        return fields | {"global_rope_scaling": RopeScaling(rope["factor"], wavelengths)}


_RENAMED = {
    "embedder/input_embedding": "embed_tokens.weight",
    "final_norm/scale": "norm.weight",
    "pre_attention_norm/scale": "input_layernorm.weight",
    "attn/query_norm/scale": "self_attn.q_norm.weight",
    "attn/key_norm/scale": "self_attn.k_norm.weight",
}
_RESHAPED = {
    "attn/q_einsum/w": Storage(("self_attn.q_proj.weight",), (0, 2, 1), 0),
    "attn/k_einsum/w": Storage(("self_attn.k_proj.weight",), (0, 2, 1), 0),
    "attn/kv_einsum/w": Storage(
        ("self_attn.k_proj.weight", "self_attn.v_proj.weight"), (0, 2, 1), 0
    ),
    "attn/attn_vec_einsum/w": Storage(("self_attn.o_proj.weight",), (1, 2, 0), 1),
    "attn/q_bias": Storage(("self_attn.q_proj.bias",), (0, 1), 0),
    "attn/kv_bias": Storage(("self_attn.k_proj.bias", "self_attn.v_proj.bias"), (0, 1), 0),
}


def gated_mlp(ours: str, theirs: str) -> dict[str, Storage]:
    gate, up, down = (f"{theirs}.{name}_proj.weight" for name in ("gate", "up", "down"))
    return {
        f"{ours}/gating_einsum": Storage((gate, up), (0, 1)),
        f"{ours}/linear": Storage((down,), (1, 0)),
    }


@dataclasses.dataclass(frozen=True)
class Names:
    """A `Naming` for the decoders of `transformers`.

    Attributes:
      own: the family's additions to the common names, keyed by our path within a layer. A plain
        string names a tensor that has our shape.
      prefix, head: the prefix of the decoder's tensors, and the name of an untied readout.
      layers: the name of the list of layers.
    """

    own: Mapping[str, str | Storage]
    prefix: str = "model."
    head: str = "lm_head.weight"
    layers: str = "layers"

    def __call__(self, path: str, ndim: int) -> Storage:
        prefix, as_is = self.prefix, tuple(range(ndim))
        if path == OUTPUT_TABLE:
            return Storage((self.head,), as_is)
        if layer := re.fullmatch(r"layer_(\d+)/(.*)", path):
            prefix, path = f"{prefix}{self.layers}.{layer[1]}.", layer[2]
        found = {**_RENAMED, **_RESHAPED, **gated_mlp("mlp", "mlp"), **self.own}[path]
        found = Storage((found,), as_is) if isinstance(found, str) else found
        return dataclasses.replace(found, names=tuple(prefix + name for name in found.names))
