"""Mistakes in what a config's Kauldron losses and metrics read, which show only while tracing."""

import contextlib
from collections.abc import Iterator

from kauldron.ktyping import errors

from ..common.errors import UserError


@contextlib.contextmanager
def explaining_keys() -> Iterator[None]:
    try:
        yield
    except (KeyError, errors.KTypeCheckError) as error:
        cause = "\n".join(str(error).replace("\\n", "\n").strip().splitlines()[:6])[:600]
        raise UserError(
            f"A loss, metric or summary cannot read its input: {cause}\n"
            "The model offers preds.<loss>, and preds.tokens.<loss> with loss, prediction, target "
            "and mask, each of shape [batch, length, 1]. See docs/kauldron.md."
        ) from None
