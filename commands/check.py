"""`diffcanvas check`."""

import argparse
import collections
from typing import TYPE_CHECKING

from ..common.errors import UserError
from ..common.limits import MAX_INPUT_TOKENS
from . import arguments

if TYPE_CHECKING:
    from ..data.batching.pipeline import CanvasDataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, required=True)


def run(args: argparse.Namespace) -> None:
    from ..data.store.source import EmptySplitError
    from ..training.cfg import building, files

    cfg, refused = files.load(args.cfg, args.overrides), 0
    longest: list[tuple[int, int]] = []
    scored = cfg.get("evals") and cfg.get("evaluate_at_end", True)
    for name in (name for name in ("train_ds", "eval_ds") if name in cfg):
        ds = building.resolve(cfg[name])
        try:
            too_long, lengths = _check(ds)
        except EmptySplitError as error:
            if name == "train_ds" or scored:
                raise
            print(error)
        else:
            refused, longest = refused + too_long, [*longest, lengths]
    if longest:
        prompt, answer = map(max, zip(*longest, strict=True))
        print(_smallest_sizes(prompt, answer, ds.canvas_size))
    if refused:
        raise UserError(
            f"{refused:,} records would be refused. Shorten them, raise the config's lengths, or "
            "set --cfg.train_ds.skip_long=True and --cfg.eval_ds.skip_long=True."
        )
    print("No record would stop a job.")


def _smallest_sizes(prompt: int, answer: int, canvas_size: int) -> str:
    canvases = f"num_canvases={max(1, -(-answer // canvas_size))} with canvas_size={canvas_size}"
    if prompt > MAX_INPUT_TOKENS:
        return (
            f"No prompt_len holds over {MAX_INPUT_TOKENS:,} tokens. The responses need {canvases}."
        )
    return f"The smallest sizes that hold every record: prompt_len={prompt}, and {canvases}."


def _check(ds: "CanvasDataset") -> tuple[int, tuple[int, int]]:
    """Prints a split's refusals and lengths. Memory does not grow with the number of records.

    Returns how many records would stop a job, and the longest prompt and response.
    """
    import numpy as np

    from ..evaluation.terminal import print_table

    prompts, answers = collections.Counter[int](), collections.Counter[int]()
    refused = 0
    for chunk in ds.scan():
        encoded = ds.admission.encode(chunk)
        prompts.update(map(len, encoded.prompts))
        answers.update(map(len, encoded.answers))
        for error in ds.admission.refusals(encoded).values():
            refused += 1
            print(error)

    def row(name: str, counts: collections.Counter[int], limit: int) -> list[object]:
        lengths, weights = np.array(list(counts.items())).T
        spread = np.percentile(
            lengths, (0, 50, 90, 99, 100), weights=weights, method="inverted_cdf"
        )
        padding = 1 - np.average(np.minimum(lengths, limit), weights=weights) / limit
        return [name, *spread, limit, f"{padding:.1%}"]

    print_table(
        f"{ds.source.name}: {prompts.total():,} records, {refused:,} too long",
        ["tokens", "shortest", "median", "p90", "p99", "longest", "limit", "padding"],
        [
            row("prompt", prompts, ds.admission.prompt_limit),
            row("response", answers, ds.admission.answer_limit),
        ],
    )
    skipped = ds.skip_long and refused < prompts.total()
    return 0 if skipped else refused, (max(prompts), max(answers))
