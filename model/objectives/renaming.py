"""Examples in which only the prompt can tell a denoiser what one token of the answer is."""

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Key
from ..arrays import RowMask
from .objective import Batch, prompt_lengths


def renamed(batch: Batch, rows: RowMask, key: Key[Array, ""]) -> Batch:
    """In each of `rows`, swaps a token that the answer copies for one that another row copies.

    The prompt `15,44,29` with the answer `44-15=29` may become `8,44,29` with `44-8=29`. The token
    must occur once in its prompt, and a row with no such token stays as it is. A changed answer is
    false, so the encoder is not trained on it.
    """
    prompt, canvas = jnp.asarray(batch["prompt"]), jnp.asarray(batch["canvas"])
    is_real = jnp.arange(prompt.shape[1]) < prompt_lengths(batch)[:, None]
    is_alone = ((prompt[:, :, None] == prompt[:, None]) & is_real[:, None]).sum(-1) == 1
    # The stop token that fills the canvas may end a turn of the prompt too, but is no copy.
    in_answer = jnp.arange(canvas.shape[1]) < batch["answer_length"][:, None]
    in_answer &= batch["canvas_mask"]
    is_copied = (prompt[:, :, None] == canvas[:, None, :, 0]) & in_answer[:, None]
    candidates = is_real & is_alone & is_copied.any(-1)
    has_one = candidates.any(1)

    old_key, new_key = jax.random.split(key)
    place = jax.random.categorical(old_key, jnp.log(candidates))
    old = jnp.take_along_axis(prompt, place[:, None], 1)
    new = jax.random.choice(new_key, old, (len(old),), p=has_one)
    changes = (rows & has_one)[:, None] & (new != old)
    return {
        **batch,
        "prompt": jnp.where(changes & is_real & (prompt == old), new, prompt),
        "canvas": jnp.where(
            changes[..., None] & (canvas == old[..., None]), new[..., None], canvas
        ),
        "encoder_target_mask": batch["encoder_target_mask"] * ~changes,
    }
