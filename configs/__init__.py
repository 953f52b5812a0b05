"""The bundled recipes. Each is one flat function that reads from top to bottom."""

from ..common.errors import UserError


def is_quick(argument: str, *others: str) -> bool:
    """Reads the argument of `--cfg=NAME:quick`, which asks for a short trial of a recipe.

    Args:
      others: any other arguments that the recipe takes.
    """
    if argument not in ("", "quick", *others):
        taken = " or ".join(f":{name}" for name in ("quick", *others))
        raise UserError(f"This config takes no argument {argument!r}. It takes {taken}.")
    return argument == "quick"
