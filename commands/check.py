"""`diffcanvas check`."""

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from ..common.errors import UserError
from ..common.limits import DERIVED_ANSWER_TOKENS, MAX_INPUT_TOKENS
from .shared import arguments

if TYPE_CHECKING:
    from ..data.batching.pipeline import CanvasDataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, required=True)


def run(args: argparse.Namespace) -> None:
    from ..data.store.source import EmptySplitError
    from ..training.cfg import files, recorded

    cfg, refused, skips = files.load(args.cfg, args.overrides), 0, list[str]()
    prompt = answer = 0
    scored = cfg.get("evals") and cfg.get("evaluate_at_end", True)
    for name in (name for name in ("train_ds", "eval_ds") if name in cfg):
        ds = recorded.resolve(cfg[name])
        if ds.num_canvases is None:
            ds = dataclasses.replace(ds, num_canvases=-(-DERIVED_ANSWER_TOKENS // ds.canvas_size))
        try:
            too_long = _check_documents(ds) if ds.task.is_raw_text else _check(ds)
        except EmptySplitError as error:
            if name == "train_ds" or scored:
                raise
            print(error)
            continue
        prompt, answer = (
            max(prompt, ds.lengths.prompts.max()),
            max(answer, ds.lengths.answers.max()),
        )
        if too_long and (not ds.skip_long or too_long == len(ds.sliced)):
            refused, skips = refused + too_long, [*skips, f"--cfg.{name}.skip_long=True"]
    if not ds.task.is_raw_text:
        print(_smallest_sizes(prompt, answer, ds.canvas_size))
    if refused:
        raise UserError(
            f"{refused:,} records would be refused. Shorten them, raise the config's lengths, or "
            f"add: {' '.join(skips)}"
        )
    print("No record would stop a job.")


def _smallest_sizes(prompt: int, answer: int, canvas_size: int) -> str:
    from ..data.batching.shapes import canvases_for

    canvases = f"num_canvases={canvases_for(answer, canvas_size)} with canvas_size={canvas_size}"
    if prompt > MAX_INPUT_TOKENS:
        return (
            f"No prompt_len holds over {MAX_INPUT_TOKENS:,} tokens. The responses need {canvases}."
        )
    return f"The smallest sizes that hold every record: prompt_len={prompt}, and {canvases}."


def _check_documents(ds: Any) -> int:
    """Tokenizes a split. A document is never too long."""
    lengths = [corpus.lengths for corpus in dataclasses.replace(ds, seed=0).batcher.corpora]
    tokens, documents = sum(int(x.sum()) for x in lengths), sum(map(len, lengths))
    print(f"{ds.source.name}: {tokens:,} tokens; documents: {documents:,}")
    return 0


def _check(ds: "CanvasDataset") -> int:
    """Prints a split's refusals and lengths, and returns how many records are too long."""
    import numpy as np

    from ..evaluation.terminal import print_table

    admission, (prompts, answers, *_) = ds.admission, ds.lengths
    # In evaluation, only the prompt decides.
    refused = np.flatnonzero(admission.too_long(prompts, answers if ds.training else 0))
    for index in refused.tolist():
        print(ds.refusal(index))

    def row(name: str, lengths: np.ndarray, limit: object) -> list[object]:
        return [name, *np.percentile(lengths, (0, 50, 90, 99, 100), method="inverted_cdf"), limit]

    print_table(
        f"{ds.source.name}: {len(prompts):,} records, {len(refused):,} too long",
        ["tokens", "shortest", "median", "p90", "p99", "longest", "limit"],
        [
            row("prompt", prompts, admission.prompt_limit),
            row("response", answers, admission.answer_limit if ds.training else "none"),
        ],
    )
    return len(refused)
