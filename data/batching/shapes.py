"""Chooses the few shapes that a dataset's training batches take, since each is compiled.

`BlockDiffusion` reads an example as one packed row: its prompt, its answer, and the answer's noisy
canvases. So a shape is mainly that row's width. The number of canvases matters only to the readout.
"""

from typing import Any, NamedTuple

import numpy as np

from ...common.shapes import Int

MAX_SHAPES = 8
_ENOUGH = 0.1  # With this share of padding, another compilation would cost more than it saves.
_READOUT = 0.3  # What a canvas token costs in the readout, in tokens of the packed row.
_WIDTHS, _COUNTS = 64, 12  # How many widths and numbers of canvases are tried.


def canvases_for(answer: Any, canvas_size: int) -> Any:
    """Returns how many canvases hold an answer of this many tokens, and its EOS."""
    return answer // canvas_size + 1


class Shape(NamedTuple):
    """Each field is a number or, for what many examples need, an array."""

    prompt: Any
    canvases: Any
    packed: Any

    @classmethod
    def of(cls, prompt: Any, answer: Any, canvas_size: int, limit: int | None) -> "Shape":
        """What an example needs, given its lengths."""
        canvases = np.minimum(canvases_for(answer, canvas_size), limit or 2**30)
        return cls(prompt, canvases, prompt + answer + canvases * canvas_size)

    def holds(self, other: "Shape") -> Any:
        prompt, canvases, packed = (mine >= its for mine, its in zip(self, other, strict=True))
        return prompt & canvases & packed


def choose(
    needs: Shape, canvas_size: int, shared: int = 0, most: int = MAX_SHAPES
) -> tuple[list[Shape], Int[np.ndarray, "examples"]]:
    """Returns shapes from the cheapest to the largest, and the first that holds each example.

    Args:
      needs: arrays with an entry for each example.
      shared: how many tokens of each prompt cost nothing, since all have them.
    """
    # Examples are counted in the cells of a coarse grid, whose corners are the possible shapes.
    (widths, column), (counts, row) = _grid(needs.packed, _WIDTHS), _grid(needs.canvases, _COUNTS)
    sizes = np.bincount(cell := column * len(counts) + row, minlength=len(widths) * len(counts))
    packed, canvases = (x.ravel() for x in np.meshgrid(widths, counts, indexing="ij"))
    holds = (packed[:, None] >= packed) & (canvases[:, None] >= canvases)
    price = packed - shared + _READOUT * canvas_size * canvases
    used = np.flatnonzero(sizes)
    costs = np.where(holds[:, used], price[:, None], np.inf)  # [shape, cell]

    # Add one shape at a time, and then move each to the best place given the others.
    chosen, real = [len(price) - 1], (needs.packed - shared).sum(dtype=np.int64)
    while len(chosen) < most:
        taken = np.array(chosen)[costs[chosen].argmin(0)]
        if real >= (1 - _ENOUGH) * ((packed[taken] - shared) @ sizes[used]):
            break
        chosen.append(chosen[0])
        for i in [*range(len(chosen) - 1, 0, -1)] * 4:
            others = costs[chosen[:i] + chosen[i + 1 :]].min(0)
            chosen[i] = int((np.minimum(costs, others) @ sizes[used]).argmin())

    useful = {chosen[0], *np.array(chosen)[costs[chosen].argmin(0)].tolist()}
    chosen = sorted(useful, key=price.__getitem__)
    shapes = [
        Shape(int(needs.prompt[holds[i][cell]].max()), int(canvases[i]), int(packed[i]))
        for i in chosen
    ]
    return shapes, holds[chosen].argmax(0).astype(np.uint8)[cell]


def _grid(
    values: Int[np.ndarray, "examples"], size: int
) -> tuple[Int[np.ndarray, "size"], Int[np.ndarray, "examples"]]:
    """Rounds values up to a few of themselves. Returns those, and each value's index in them."""
    present = np.flatnonzero(np.bincount(values))
    wanted = np.geomspace(present[0], present[-1], size)
    edges = np.unique([*present[present.searchsorted(wanted[:-1].astype(int))], present[-1]])
    return edges, edges.searchsorted(values)
