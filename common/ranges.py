"""Type annotations that give a setting's allowed range, as in `steps: Count`."""

import dataclasses
import math
import numbers
import typing
from collections.abc import Callable
from typing import Annotated, Any

from .errors import UserError


@dataclasses.dataclass(frozen=True)
class _Range:
    description: str
    kind: type
    holds: Callable[[Any], bool]  # Written so that NaN fails.


Count = Annotated[int, _Range("a whole number, at least 1", numbers.Integral, lambda x: x >= 1)]
Whole = Annotated[int, _Range("a whole number, at least 0", numbers.Integral, lambda x: x >= 0)]
Integer = Annotated[int, _Range("a whole number", numbers.Integral, lambda x: True)]
Seed = Annotated[
    int, _Range("a whole number from 0 to 2**63 - 1", numbers.Integral, lambda x: 0 <= x < 2**63)
]
Share = Annotated[float, _Range("a number from 0 to 1", numbers.Real, lambda x: 0 <= x <= 1)]
Positive = Annotated[float, _Range("a number above 0", numbers.Real, lambda x: 0 < x < math.inf)]
Rate = Annotated[float, _Range("finite and at least 0", numbers.Real, lambda x: 0 <= x < math.inf)]
NonNegative = Annotated[float, _Range("a number, at least 0", numbers.Real, lambda x: x >= 0)]


def check_value(name: str, value: Any, annotation: Any) -> None:
    """Checks a value against a range type above, which may be optional. Other types pass."""
    options = (annotation, *typing.get_args(annotation))
    if value is None and type(None) in options:
        return
    if hasattr(value, "shape") and not isinstance(value, numbers.Number):
        return  # An array, whose value may not be known yet. No config gives one.
    for rule in (rule for option in options for rule in getattr(option, "__metadata__", ())):
        if isinstance(rule, _Range) and not (isinstance(value, rule.kind) and rule.holds(value)):
            raise UserError(f"{name} must be {rule.description}, not {value!r}.")


def check_fields(settings: Any, **inherited: Any) -> None:
    """Checks a dataclass's fields. `inherited` gives ranges for a library base class's fields."""
    types = {field.name: field.type for field in dataclasses.fields(settings)} | inherited
    for name, annotation in types.items():
        check_value(f"{type(settings).__name__}.{name}", getattr(settings, name), annotation)
