"""Names for the array types that most signatures in `model/` share."""

from jax import Array

from ..common.shapes import Bool, Float, Int

type Tokens = Int[Array, "batch length"]
type Places = Int[Array, "batch length"]  # Each token's position in its text.
type Lengths = Int[Array, "batch"]  # A number of tokens for each row.
type RowMask = Bool[Array, "batch"]
type Hidden = Float[Array, "batch length embed"]
type ByHead = Float[Array, "batch length heads size"]

type Canvas = Int[Array, "batch canvas"]
type CanvasMask = Bool[Array, "batch canvas"]
type CanvasHidden = Float[Array, "batch canvas embed"]
type CanvasByHead = Float[Array, "batch canvas heads size"]
