"""Array types that name their axes, as in `Float[Array, "batch canvas embed"]`.

The notation is `jaxtyping`'s: `*name` stands for any number of axes, and `#name` for one that may
have size 1. These check nothing and import nothing, since `model/` runs with JAX alone.
"""

from typing import Annotated as Bool
from typing import Annotated as Float
from typing import Annotated as Int
from typing import Annotated as Key

__all__ = ["Bool", "Float", "Int", "Key"]
