"""The bundled recipes. Each is one flat function that reads from top to bottom."""

from ..common.errors import UserError


def is_quick(argument: str) -> bool:
    """Reads the argument of `--cfg=NAME:quick`, which asks for a short trial of a recipe."""
    if argument not in ("", "quick"):
        raise UserError(f"This config takes no argument {argument!r}. It takes :quick.")
    return argument == "quick"
