"""The shape of a Gemma 4 text model."""

import dataclasses
from typing import Any, NamedTuple


class Heads(NamedTuple):
    """One layer's attention."""

    kv_heads: int
    size: int
    k_eq_v: bool
    window: int | None
    base_frequency: float
    rope_proportion: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaConfig:
    """The text fields of `gemma`'s `TransformerConfig`, whose own module imports TensorFlow.

    `attention_types` has a letter for each layer: L for local (sliding), G for global.
    """

    num_embed: int
    embed_dim: int
    hidden_dim: int
    num_heads: int
    head_dim: int
    num_kv_heads: int
    attention_types: str
    final_logit_softcap: float | None = 30.0
    use_post_attn_norm: bool = True
    use_post_ffw_norm: bool = True
    sliding_window_size: int = 1024
    num_global_kv_heads: int | None = None
    global_key_size: int | None = None
    k_eq_v_global: bool = False
    local_base_frequency: float = 10_000.0
    global_base_frequency: float = 1_000_000.0
    local_rope_proportion: float = 1.0
    global_rope_proportion: float = 0.25
    num_experts: int = 0
    expert_dim: int = 0
    top_k_experts: int = 0
    norm_eps: float = 1e-6

    def heads(self, layer: int) -> Heads:
        if self.attention_types[layer] == "L":
            return Heads(
                self.num_kv_heads,
                self.head_dim,
                False,
                self.sliding_window_size,
                self.local_base_frequency,
                self.local_rope_proportion,
            )
        return Heads(
            self.num_global_kv_heads or self.num_kv_heads,
            self.global_key_size or self.head_dim,
            self.k_eq_v_global,
            None,
            self.global_base_frequency,
            self.global_rope_proportion,
        )

    @classmethod
    def from_gemma(cls, preset: Any) -> "GemmaConfig":
        """From a `TransformerConfig`, such as `gm.nn.Gemma4_26B_A4B.config`."""
        fields = {f.name: getattr(preset, f.name, f.default) for f in dataclasses.fields(cls)}
        fields["attention_types"] = "".join(kind.name[0] for kind in preset.attention_types)
        return cls(**fields)  # type: ignore[arg-type]


DIFFUSION_GEMMA_26B = GemmaConfig(
    num_embed=262_144,
    embed_dim=2816,
    hidden_dim=2112,
    num_heads=16,
    head_dim=256,
    num_kv_heads=8,
    attention_types="LLLLLG" * 5,
    num_global_kv_heads=2,
    global_key_size=512,
    k_eq_v_global=True,
    num_experts=128,
    expert_dim=704,
    top_k_experts=8,
)
