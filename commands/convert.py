"""`diffcanvas convert`."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from . import arguments

if TYPE_CHECKING:
    from ..data.task import Examples, Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")
    arguments.add_dataset_output(parser)
    parser.add_argument(
        "--task", help="a built-in's name or MODULE:CLASS; default: from the first file"
    )
    parser.add_argument("--skip_bad_rows", action="store_true", help="list them and go on")


def run(args: argparse.Namespace) -> None:
    import tqdm

    from ..data import registry
    from ..data.task import refuse

    task = registry.detect(args.files[0]) if args.task is None else registry.find(args.task)
    skipped = 0

    def skip(message: str) -> None:
        nonlocal skipped
        skipped += 1
        tqdm.tqdm.write(f"Skipped {message}", file=sys.stderr)

    def chunks() -> Iterator["Examples"]:
        with tqdm.tqdm(desc="convert", unit=" rows", unit_scale=True, delay=0.5) as bar:
            for file in args.files:
                for chunk in task.read(file, skip if args.skip_bad_rows else refuse):
                    bar.update(len(chunk))
                    yield chunk

    write(args, task, chunks())
    if skipped:
        print(f"Skipped {skipped:,} bad rows.")


def write(args: argparse.Namespace, task: "Task", chunks: Iterable["Examples"]) -> None:
    from ..data.writer import write_dataset

    written = write_dataset(
        args.out,
        task,
        chunks,
        eval_fraction=args.eval_fraction,
        shards=args.shards,
        overwrite=args.overwrite,
    )
    print(
        f"Wrote {written.count('train'):,} train and {written.count('eval'):,} eval records "
        f"({', '.join(task.features)}) to {args.out}. {written.duplicates:,} duplicates"
        + (" were kept, each in the split of its first copy." if written.duplicates else ".")
    )
