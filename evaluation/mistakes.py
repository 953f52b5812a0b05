"""Errors from inside Kauldron's steps that are the config's fault, as short messages."""

import contextlib
from collections.abc import Iterator

from jax.experimental import checkify
from kauldron.ktyping import errors

from ..common.errors import UserError


@contextlib.contextmanager
def explaining_checks() -> Iterator[None]:
    try:
        yield
    except checkify.JaxRuntimeError as error:
        raise UserError(f"A check of checkify_error_categories failed: {error}") from None


@contextlib.contextmanager
def explaining_keys() -> Iterator[None]:
    """What a loss or metric reads is looked up only when its step is traced."""
    try:
        yield
    except (KeyError, errors.KTypeCheckError) as error:
        cause = "\n".join(str(error).replace("\\n", "\n").strip().splitlines()[:6])[:600]
        raise UserError(
            f"A loss, metric or summary cannot read its input: {cause}\n"
            "The model offers preds.<loss>, and preds.tokens.<loss> with loss, prediction, target "
            "and mask, each of shape [batch, length, 1]. See docs/kauldron.md. After "
            "changing the objective, pass --cfg.train_losses={} to minimise its own losses."
        ) from None
