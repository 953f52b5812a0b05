"""`diffcanvas convert`."""

import argparse
import collections
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ..common.errors import UserError
from . import arguments

if TYPE_CHECKING:
    from ..data import Examples, Task

_SHOWN_CHARS = 200
_HELD_OUT = re.compile(r"(?<![a-z])(test|dev|val|valid|validation|eval)(?![a-z])", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="or a folder, glob or hf:// name")
    arguments.add_dataset_output(parser).add_argument(
        "--eval",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="the set's own test split",
    )
    parser.add_argument(
        "--task", help="a built-in's name or MODULE:CLASS; default: from the first file"
    )
    parser.add_argument("--skip_invalid", action="store_true", help="list such rows and go on")
    arguments.add_columns(parser)


def run(args: argparse.Namespace) -> None:
    from ..data import registry
    from ..data.importing.formats.sources import expand

    train, held_out = ([f for n in names for f in expand(n)] for names in (args.files, args.eval))
    reserved = set(map(os.path.realpath, held_out))
    if not (train := [file for file in train if os.path.realpath(file) not in reserved]):
        raise UserError("--eval names every file, so none is left to train on.")
    columns = args.prompt_column, args.response_column
    if args.task is None:
        task = registry.detect(train[0], *columns)
    else:
        task = registry.with_columns(registry.find(args.task), *columns)

    reader = _Reader(task, args.skip_invalid)
    eval_chunks = reader.chunks(held_out) if held_out else None
    write(args, task, reader.chunks(train), eval_chunks)
    reader.report()
    root = os.path.commonpath(list(map(os.path.abspath, train)))
    tests = [file for file in train if _HELD_OUT.search(os.path.relpath(file, root))]
    if 0 < len(tests) < len(train):
        print(
            f"Warning: {tests[0]} will be trained on. Pass --eval for a test split.",
            file=sys.stderr,
        )


def write(
    args: argparse.Namespace,
    task: "Task",
    chunks: Iterable["Examples"],
    eval_chunks: Iterable["Examples"] | None = None,
) -> None:
    from ..data.store.writer import write_dataset

    written = write_dataset(
        args.out,
        task,
        chunks,
        eval_fraction=args.eval_fraction,
        shards=args.shards,
        overwrite=args.overwrite,
        eval_chunks=eval_chunks,
    )
    kept = " were kept" if eval_chunks else " were kept, each in the split of its first copy"
    print(
        f"Wrote {written.count('train'):,} train and {written.count('eval'):,} eval records "
        f"({', '.join(task.features)}) to {args.out}. {written.duplicates:,} duplicates"
        f"{kept if written.duplicates else ''}."
    )
    if eval_chunks is not None:
        print(f"Prompts that stand in both splits: {written.in_both:,}.")


class _Reader:
    """Streams files, and keeps what the user should know of how they were read."""

    def __init__(self, task: "Task", skip_invalid: bool) -> None:
        self._task, self._skip_invalid, self._skipped = task, skip_invalid, 0
        self._files_by_usage = collections.defaultdict[str, list[str]](list)
        self._first: list[tuple[str, str]] = []

    def chunks(self, files: Iterable[str]) -> Iterator["Examples"]:
        import tqdm

        with tqdm.tqdm(desc="convert", unit=" examples", unit_scale=True, delay=0.5) as bar:
            for file in files:
                usage = None
                for chunk in self._task.read(file, self._on_bad_row):
                    bar.update(len(chunk))
                    usage = chunk.usage
                    if len(chunk) and not self._first:
                        self._first = self._spelled_out(chunk)
                    yield chunk
                if usage:
                    self._files_by_usage[str(usage)].append(file)

    def report(self) -> None:
        for usage, (file, *others) in self._files_by_usage.items():
            print(f"{file}{f' and {len(others):,} more' if others else ''}: {usage}")
        print("The first example:")
        for role, text in self._first:
            print(f"  {role}: {text[:_SHOWN_CHARS]!r}{'…' if len(text) > _SHOWN_CHARS else ''}")
        if self._skipped:
            print(f"Skipped {self._skipped:,} invalid rows.")

    def _spelled_out(self, chunk: "Examples") -> list[tuple[str, str]]:
        pair = zip(self._task.features, (chunk.inputs[0], chunk.answers[0]), strict=True)
        others = chunk.other_answers[0][:3] if chunk.other_answers else ()
        return [*chunk.turns(0)[:-1], *pair, *(("also right", text) for text in others)]

    def _on_bad_row(self, message: str) -> None:
        import tqdm

        if not self._skip_invalid:
            raise UserError(f"{message}\n--skip_invalid leaves such rows out, and lists them.")
        self._skipped += 1
        tqdm.tqdm.write(f"Skipped {message}", file=sys.stderr)
