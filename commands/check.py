"""`diffcanvas check`."""

import argparse
import collections
from typing import TYPE_CHECKING

from ..common.errors import UserError
from . import arguments

if TYPE_CHECKING:
    from ..data.pipeline import CanvasDataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, required=True)


def run(args: argparse.Namespace) -> None:
    from ..data.source import EmptySplitError
    from ..training import configuration

    cfg, refused = configuration.load(args.cfg, args.overrides), 0
    for name in ("train_ds", "eval_ds"):
        try:
            refused += _check(configuration.resolve_part(cfg[name])) if name in cfg else 0
        except EmptySplitError as error:
            print(error)
    if refused:
        raise UserError(
            f"{refused:,} records would be refused. Shorten them, raise the config's lengths, or "
            "set --cfg.train_ds.skip_long=True and --cfg.eval_ds.skip_long=True."
        )
    print("No record would stop a job.")


def _check(ds: "CanvasDataset") -> int:
    """Prints a split's refusals and lengths. Memory does not grow with the number of records."""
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
    return 0 if ds.skip_long else refused
