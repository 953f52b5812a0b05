"""The diffusion losses computed the obvious way, on full logits: an oracle and a baseline."""

import jax
import jax.numpy as jnp
import optax


def losses(objective, backbone, params, batch, key):
    """Draws the same noise as `objective`. Prompts must be unpadded."""
    corrupt_key, condition_key = jax.random.split(key)
    index, clean, noisy, scored = objective.corrupt(backbone, batch, corrupt_key)
    size, canvas_size = clean.shape
    table = params["embedder"]["input_embedding"]

    def logits(hidden):
        return 30 * jnp.tanh(hidden @ table.T / 30)

    def mean_loss(hidden, targets, mask):
        values = optax.softmax_cross_entropy_with_integer_labels(logits(hidden), targets)
        return (values * mask).sum() / mask.sum()

    tokens = jnp.concatenate([batch["prompt"], batch["canvas"][..., 0]], 1)
    encoded, cache = backbone.encode(params, tokens, batch["prompt"].shape[1] + index * canvas_size)
    nothing = backbone.start(size, canvas_size)
    first = logits(backbone.denoise(params, noisy, cache, nothing).hidden)
    signal = jax.lax.stop_gradient(jax.nn.softmax(first) @ table * table.shape[1] ** 0.5)
    signal *= jax.random.bernoulli(condition_key, objective.self_conditioning, (size, 1, 1))
    hidden = backbone.denoise(params, noisy, cache, signal).hidden
    next_token = mean_loss(encoded, batch["encoder_target"], batch["encoder_target_mask"])
    return {
        "canvas": mean_loss(hidden, clean, scored),
        "encoder": objective.encoder_weight * next_token,
    }
