"""A lineup puzzle: its wording, its checker and its generator."""

import itertools
import re
from typing import NamedTuple, Self

import numpy as np

from ...common.errors import UserError

# Each is one token for SmolLM2, with or without a space before it.
ANIMALS = (
    *("ant", "bat", "bear", "bee", "bird", "cat", "dog", "fish", "fox"),
    *("hen", "horse", "lion", "mouse", "owl", "pig", "rat", "snake", "wolf"),
)
_EXAMPLE = "Line up cat, dog, fox. Rules: fox before cat, dog after cat."
_PROMPT = re.compile(r"line up (\w+(?:, \w+)+)\. rules: (.+?)\.?")
_RULE = re.compile(r"(\w+) (before|after) (\w+)")


class Rule(NamedTuple):
    """`cat before dog` allows other animals between the two."""

    subject: str
    relation: str  # "before" or "after".
    other: str

    def holds(self, order: list[str]) -> bool:
        return (order.index(self.subject) < order.index(self.other)) == (self.relation == "before")


class Puzzle(NamedTuple):
    animals: tuple[str, ...]
    rules: tuple[Rule, ...]

    def __str__(self) -> str:
        rules = ", ".join(" ".join(rule) for rule in self.rules)
        return f"Line up {', '.join(self.animals)}. Rules: {rules}."

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _PROMPT.fullmatch(re.sub(" ?, ?", ", ", " ".join(text.lower().split())))
        if not found or not all(map(_RULE.fullmatch, found[2].split(", "))):
            raise UserError(f"a lineup puzzle reads like {_EXAMPLE!r}, and this one does not")
        animals = tuple(found[1].split(", "))
        rules = tuple(Rule(*words) for words in _RULE.findall(found[2]))
        if len(named := set(animals)) < len(animals):
            raise UserError("the puzzle lists an animal twice")
        for rule in rules:
            if len({rule.subject, rule.other} & named) < 2:
                raise UserError(f"the rule {' '.join(rule)!r} needs two of the listed animals")
        return cls(animals, rules)

    def accepts(self, answer: str) -> bool:
        """An answer names each animal once, and has no other word."""
        order = re.findall(r"\w+", answer.lower())
        return sorted(order) == sorted(self.animals) and all(x.holds(order) for x in self.rules)


def draw(rng: np.random.Generator, animals: int, rules: int) -> tuple[Puzzle, str]:
    """Returns a puzzle and one of its answers. The rules are true of a random order."""
    order = rng.choice(ANIMALS, animals, replace=False).tolist()
    pairs = rng.permutation(list(itertools.combinations(order, 2)))[:rules].tolist()
    said = (Rule(a, "before", b) if rng.random() < 0.5 else Rule(b, "after", a) for a, b in pairs)
    return Puzzle(tuple(rng.permutation(order).tolist()), tuple(said)), ", ".join(order)
