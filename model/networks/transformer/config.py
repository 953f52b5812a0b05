"""The shape and arithmetic of a transformer. The defaults are DiffusionGemma's."""

import dataclasses
from typing import Any, NamedTuple

from ....common.errors import UserError
from ....common.ranges import Count, NonNegative, Positive, Share, Whole, check_fields
from ...ops.experts import GroupedRouter
from ...ops.layers import ACTIVATIONS, RopeScaling

# What makes a model that was trained on next tokens a denoiser.
AUTOREGRESSIVE: dict[str, Any] = {"shifted": True, "adds_mask": True, "denoiser_weights": False}


class Heads(NamedTuple):
    """The attention settings of one layer."""

    kv_heads: int
    size: int
    k_eq_v: bool
    window: int | None
    base_frequency: float
    rope_proportion: float
    rope_scaling: RopeScaling | None = None
    queries: int = 1  # How many query heads there are.
    rotary_dim: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaConfig:
    """The text fields of `gemma`'s `TransformerConfig`, and those that other families need.

    Attributes:
      num_embed: the size of the vocabulary.
      embed_dim, hidden_dim: the widths of the residual stream and of the dense MLP.
      num_heads, num_kv_heads, head_dim: query heads, the key heads that they share, and their size.
        If `num_kv_heads` is None, each query head has a key head of its own.
      attention_types: a letter for each layer: L for local (sliding), G for global.
      final_logit_softcap: the logits become `cap * tanh(logits / cap)`.
      use_post_attn_norm, use_post_ffw_norm: normalise a branch before it joins the residual stream.
      sliding_window_size: how many tokens a local layer sees.
      num_global_kv_heads, global_key_size: for global layers, if they differ from local ones.
      k_eq_v_global: global layers take their keys and values from one projection.
      local_base_frequency, global_base_frequency: the bases of the rotary positions.
      local_rope_proportion, global_rope_proportion: the fraction of a head that is rotated.
      rotary_dim: only so many first features of a head have rotary positions, as if they were a
        whole head.
      num_experts, expert_dim, top_k_experts: an optional mixture of experts beside the dense MLP.
      router: how the experts are chosen. None is Gemma 4's way.
      dense_layers: this many first layers have no experts.
      shared_expert_dim: the width of the dense MLP beside the experts, if it is not `hidden_dim`.
      shifted: the output at position `i - 1` predicts token `i`, as in a next-token model.
      adds_mask: the mask is the first id past the vocabulary, and has an embedding of its own.
      denoiser_weights: the denoiser has parts that the encoder lacks, as in DiffusionGemma. They
        are a norm on its input, a self-conditioner, and skip scales of its own.
      activation: the MLPs' activation: gelu, in its tanh form, or silu.
      use_query_key_norm, use_value_norm: normalise each head's queries and keys, and its values.
      norm_offset: a constant that is added to the learned scale of every norm.
      query_scale: a constant that multiplies the attention scores.
      use_qkv_bias: the query, key and value projections have biases.
      use_skip_scale: each block multiplies its output by a learned scalar.
      scale_embeddings: the token embeddings are multiplied by `sqrt(embed_dim)`.
      tie_embeddings: the readout uses the input embedding table.
      global_rope_scaling: stretches the global layers' rotary positions for long contexts.
      layer_embed_dim: the width of the per-layer token embeddings, or 0 for none.
      num_kv_shared_layers: this many final layers compute no keys and values. Each reuses those of
        the last layer of its type that does.
      kv_shared_hidden_dim: the MLP width in those final layers, if it differs.
      layers_without_rope: these layers have no rotary positions.
    """

    num_embed: Count
    embed_dim: Count
    hidden_dim: Count
    num_heads: Count
    head_dim: Count
    num_kv_heads: Count | None = None
    attention_types: str
    final_logit_softcap: Positive | None = 30.0
    use_post_attn_norm: bool = True
    use_post_ffw_norm: bool = True
    sliding_window_size: Whole | None = 1024
    num_global_kv_heads: Count | None = None
    global_key_size: Count | None = None
    k_eq_v_global: bool = False
    local_base_frequency: Positive = 10_000.0
    global_base_frequency: Positive = 1_000_000.0
    local_rope_proportion: Share = 1.0
    global_rope_proportion: Share = 0.25
    rotary_dim: Count | None = None
    num_experts: Whole = 0
    expert_dim: Whole = 0
    top_k_experts: Whole = 0
    router: GroupedRouter | None = None
    dense_layers: Whole = 0
    shared_expert_dim: Whole | None = None
    norm_eps: NonNegative = 1e-6
    shifted: bool = False
    adds_mask: bool = False
    denoiser_weights: bool = True
    activation: str = "gelu"
    use_query_key_norm: bool = True
    use_value_norm: bool = True
    norm_offset: NonNegative = 0.0
    query_scale: Positive = 1.0
    use_qkv_bias: bool = False
    use_skip_scale: bool = True
    scale_embeddings: bool = True
    tie_embeddings: bool = True
    global_rope_scaling: RopeScaling | None = None
    layer_embed_dim: Whole = 0
    num_kv_shared_layers: Whole = 0
    kv_shared_hidden_dim: Count | None = None
    layers_without_rope: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_fields(self)
        if not self.attention_types or set(self.attention_types) - set("LG"):
            raise UserError(
                f"attention_types needs an L or a G for each layer, not {self.attention_types!r}."
            )
        layers, unrotated = range(len(self.attention_types)), self.layers_without_rope
        if not isinstance(unrotated, tuple) or not set(unrotated) <= set(layers):
            raise UserError(
                f"GemmaConfig.layers_without_rope must be some layers, not {unrotated!r}."
            )
        for heads in map(self.heads, layers):
            if self.num_heads % heads.kv_heads:
                raise UserError(
                    f"num_heads ({self.num_heads}) must be a multiple of the number of key heads "
                    f"({heads.kv_heads})."
                )
        if self.num_experts and not (
            self.expert_dim and 0 < self.top_k_experts <= self.num_experts
        ):
            raise UserError(
                f"With {self.num_experts} experts, expert_dim must be at least 1, and "
                f"top_k_experts from 1 to {self.num_experts}."
            )
        if self.router:
            self.router.check(self.num_experts, self.top_k_experts)
        allowed = ["gelu"] if self.num_experts and not self.router else ACTIVATIONS
        if self.activation not in allowed:
            raise UserError(f"activation must be {' or '.join(allowed)}, not {self.activation!r}.")
        if set(self._types_with_keys) != set(self.attention_types):
            raise UserError(
                f"num_kv_shared_layers={self.num_kv_shared_layers} leaves a type of layer with no "
                "keys to share."
            )

    @property
    def _types_with_keys(self) -> str:
        return self.attention_types[: -self.num_kv_shared_layers or None]

    def kv_source(self, layer: int) -> int:
        """Returns the layer whose keys and values `layer` attends to, which is usually itself."""
        own = self._types_with_keys
        return layer if layer < len(own) else own.rindex(self.attention_types[layer])

    def has_experts(self, layer: int) -> bool:
        return bool(self.num_experts) and layer >= self.dense_layers

    def mlp_dim(self, layer: int) -> int:
        if self.has_experts(layer) and self.shared_expert_dim is not None:
            return self.shared_expert_dim
        return (self.kv_source(layer) != layer and self.kv_shared_hidden_dim) or self.hidden_dim

    def heads(self, layer: int) -> Heads:
        kv_heads = self.num_kv_heads or self.num_heads
        rotates = layer not in self.layers_without_rope
        if self.attention_types[layer] == "L":
            return Heads(
                kv_heads,
                self.head_dim,
                False,
                self.sliding_window_size,
                self.local_base_frequency,
                self.local_rope_proportion if rotates else 0.0,
                queries=self.num_heads,
                rotary_dim=self.rotary_dim,
            )
        return Heads(
            self.num_global_kv_heads or kv_heads,
            self.global_key_size or self.head_dim,
            self.k_eq_v_global,
            None,
            self.global_base_frequency,
            self.global_rope_proportion if rotates else 0.0,
            self.global_rope_scaling,
            self.num_heads,
            self.rotary_dim,
        )
