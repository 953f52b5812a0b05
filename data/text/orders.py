"""A synthetic text task for trying a recipe without data. It maps requests to function calls."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from ...common.ranges import Count, Seed, check_fields
from ..examples import Examples
from ..store.generated import cached
from ..task import Task

_ITEMS = "apples bricks candles chairs drums helmets jackets lamps maps pencils ropes tents"
_COLOURS = "black blue brown green grey orange purple red white yellow"
_CITIES = "Athens Berlin Cairo Delhi Lima Lisbon Madrid Nairobi Oslo Paris Seoul Tokyo"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_REQUESTS = {
    "send {count} {colour} {item} to {city} on {day}": "Ship",
    "on {day} our shop in {city} needs {count} {item}": "Ship",
    "how many {colour} {item} are left in {city}": "Count",
    "cancel the {item} that were due on {day}": "Cancel",
    "{city} wants to give back {count} {item}, the {colour} ones": "Return",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Orders:
    """A `default_data` source that maps `send 3 red lamps to Oslo…` to `Ship(item=lamps, …)`."""

    count: Count = 4000
    seed: Seed = 0

    def __post_init__(self) -> None:
        check_fields(self)

    def make(self) -> str:
        return cached(f"orders-1-{self.count}-{self.seed}", Task(), lambda: [self.examples()])

    def examples(self) -> Examples:
        rng, pairs = np.random.default_rng(self.seed), {}
        choices: dict[str, Any] = {
            "item": _ITEMS.split(),
            "colour": _COLOURS.split(),
            "count": range(2, 100),
            "city": _CITIES.split(),
            "day": _DAYS.split(),
        }
        for request, action in itertools.islice(itertools.cycle(_REQUESTS.items()), self.count):
            slots = {k: rng.choice(v) for k, v in choices.items() if f"{{{k}}}" in request}
            arguments = ", ".join(f"{name}={value}" for name, value in slots.items())
            pairs[request.format(**slots)] = f"{action}({arguments})"
        return Examples(list(pairs), list(pairs.values()), lambda i: f"generated order {i + 1}")
