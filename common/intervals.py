"""Confidence intervals."""

import math

Z_95 = 1.959964  # Standard deviations to each side of a 95% interval.


def wilson(hits: float, count: float) -> tuple[float, float]:
    """Returns Wilson's 95% interval for the rate `hits / count`."""
    z = Z_95
    centre = (hits + z * z / 2) / (count + z * z)
    spread = z * math.sqrt(hits * (count - hits) / count + z * z / 4) / (count + z * z)
    return (0.0 if hits == 0 else centre - spread), (1.0 if hits == count else centre + spread)
