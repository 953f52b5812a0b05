"""Pure functions that bring stored data up to the latest format, in memory.

No other code knows an earlier format. `tests/stored/` runs these on what each release wrote.
"""

from .records import record_from_1, record_from_2
from .results import curves, details_from_1, details_from_2, sweep_from_1, sweep_from_2

__all__ = [
    "curves",
    "details_from_1",
    "details_from_2",
    "record_from_1",
    "record_from_2",
    "sweep_from_1",
    "sweep_from_2",
]
