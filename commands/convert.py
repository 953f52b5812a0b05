"""`diffcanvas convert`."""

import argparse
import collections
import os
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ..common.errors import UserError
from ..common.phases import Phase, say
from .shared import arguments

if TYPE_CHECKING:
    from ..data import Examples, Task

_SHOWN_CHARS = 200
_EVAL_FRACTION = 0.1
_SPLITS = 3  # So few files are more likely a set's splits than a collection of texts.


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

    flags = arguments.reading(args)
    named = args.task and registry.with_flags(registry.find(args.task), flags)
    train, held_out, unused = _by_split(args, is_raw_text=bool(named and named.is_raw_text))
    task = named or registry.detect(train[0], flags)

    reader = _Reader(task, args.skip_invalid)
    eval_chunks = reader.chunks(held_out) if held_out or _marks_test_rows(task, train) else None
    preview = (chunk for file in train for chunk in task.read(file, lambda message: None))
    write(args, task, reader.chunks(train), eval_chunks, preview)
    reader.report()
    if held_out and not args.eval:
        print(f"By its name, this is the eval split: {_some(held_out)}.")
    if unused:
        print(f"Left out, as a test split by its name: {_some(unused)}. --eval would score it.")


def write(
    args: argparse.Namespace,
    task: "Task",
    chunks: Iterable["Examples"],
    eval_chunks: Iterable["Examples"] | None = None,
    preview: Iterable["Examples"] | None = None,
) -> None:
    """Writes a dataset, and says what it has.

    Args:
      eval_chunks: the data's own split. No more is then held out, unless a flag asks for it.
      preview: the same as `chunks`, for `Task.hold_out`.
    """
    from ..data.store.writer import write_dataset

    usual = _EVAL_FRACTION if eval_chunks is None else 0
    share = usual if args.eval_fraction is None else args.eval_fraction
    if preview is not None:
        chunks, share = task.hold_out(chunks, share, preview)
    written = write_dataset(
        args.out,
        task,
        chunks,
        eval_fraction=share,
        shards=args.shards,
        overwrite=args.overwrite,
        eval_chunks=eval_chunks or (),
    )
    print(
        f"Wrote {written.count('train'):,} train and {written.count('eval'):,} eval records "
        f"({', '.join(task.features)}) to {args.out}. {written.duplicates:,} duplicates"
        f"{' were kept' if written.duplicates else ''}."
    )
    if eval_chunks is not None:
        kind = "Records" if task.is_raw_text else "Prompts"
        print(f"{kind} that stand in both splits: {written.in_both:,}.")


def _by_split(
    args: argparse.Namespace, *, is_raw_text: bool
) -> tuple[list[str], list[str], list[str]]:
    """Returns the files to train on, those to score, and those of any other held-out split."""
    from ..data.importing.formats.sources import expand

    files, held_out = (
        [file for name in names for file in expand(name, any_suffix=is_raw_text)]
        for names in (args.files, args.eval)
    )
    root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
    reserved = set(map(os.path.realpath, held_out))
    if not (files := [file for file in files if os.path.realpath(file) not in reserved]):
        raise UserError("--eval names every file, so none is left to train on.")
    paths = {file: os.path.relpath(file, root) for file in files}
    if is_raw_text and len(files) > _SPLITS:
        names = _splits_of_texts(paths)
    else:
        names = {file: _split_named(path) for file, path in paths.items()}
    tests = [file for file in files if names[file]]
    if not (train := [file for file in files if not names[file]]):
        if args.eval_fraction == 1 or set(files) <= set(args.files):  # The user has chosen them.
            return files, held_out, []
        raise UserError(
            f"By its name, every file is a test split: {_some(tests)}. To only score them, add "
            "--eval_fraction=1. To train on some, name those files."
        )
    # A set's validation split is the one to score during research.
    held_out = held_out or [file for file in tests if "test" not in names[file]] or tests
    return train, held_out, sorted(set(tests) - set(held_out))


def _split_named(path: str) -> str:
    """Returns the held-out split that the innermost telling part of a path names, or ""."""
    from ..data.importing.formats.rows import HELD_OUT

    for part in reversed(re.sub("(?<=[a-z])(?=[A-Z])", "_", path).lower().split("/")):
        if re.search("(?<![a-z])train", part):
            return ""
        if found := HELD_OUT.search(part):
            return found[0]
    return ""


def _splits_of_texts(paths: dict[str, str]) -> dict[str, str]:
    """A text may be called `testing.md`. So a name counts only beside a twin that has `train`.

    That is so for `wiki.valid.raw` and `wiki.train.raw`, and for `test/a.txt` and `train/b.txt`.
    """
    from ..data.importing.formats.rows import HELD_OUT

    def forms(path: str, word: re.Pattern[str]) -> set[tuple[str, ...]]:
        """The path up to the end of each part that has the word, without it or a shard's number."""
        parts = re.sub(r"-?\d[\w-]*", "", path.lower()).split("/")
        return {(*parts[:i], word.sub("*", x)) for i, x in enumerate(parts) if word.search(x)}

    twins = set().union(*(forms(path, re.compile("train(ing)?")) for path in paths.values()))
    return {
        file: _split_named(path) if forms(path, HELD_OUT) & twins else ""
        for file, path in paths.items()
    }


def _marks_test_rows(task: "Task", files: Iterable[str]) -> bool:
    """Whether a `split` column marks any row. Only the files that have one are read to the end."""
    for file in files:
        for chunk in task.read(file, lambda message: None):
            if any(chunk.held_out):
                return True
            if not chunk.usage or "split" not in chunk.usage.used.values():
                break
    return False


def _some(files: list[str]) -> str:
    return files[0] + (f" and {len(files) - 1:,} more" if files[1:] else "")


class _Reader:
    """Streams files, and keeps what the user should know of how they were read."""

    def __init__(self, task: "Task", skip_invalid: bool) -> None:
        self._task, self._skip_invalid, self._skipped = task, skip_invalid, 0
        self._files_by_usage = collections.defaultdict[str, list[str]](list)
        self._first: list[tuple[str, str]] = []

    def chunks(self, files: Iterable[str]) -> Iterator["Examples"]:
        with Phase("converting", unit="examples") as phase:
            for file in files:
                usage = None
                for chunk in self._task.read(file, self._on_bad_row):
                    phase.advance(len(chunk))
                    usage = chunk.usage
                    if len(chunk) and not self._first:
                        self._first = self._spelled_out(chunk)
                    yield chunk
                if usage:
                    self._files_by_usage[str(usage)].append(file)

    def report(self) -> None:
        for usage, files in self._files_by_usage.items():
            print(f"{_some(files)}: {usage}")
        print("The first example:")
        for role, text in self._first:
            print(f"  {role}: {text[:_SHOWN_CHARS]!r}{'…' if len(text) > _SHOWN_CHARS else ''}")
        if self._skipped:
            print(f"Skipped {self._skipped:,} invalid rows.")

    def _spelled_out(self, chunk: "Examples") -> list[tuple[str, str]]:
        if self._task.is_raw_text:
            return [(self._task.features[0], chunk.inputs[0])]
        pair = zip(self._task.features, (chunk.inputs[0], chunk.answers[0]), strict=True)
        others = chunk.other_answers[0][:3] if chunk.other_answers else ()
        thought = [("thought", text) for text in chunk.thoughts[:1] if text]
        return [*chunk.turns(0)[:-1], *pair, *thought, *(("also right", text) for text in others)]

    def _on_bad_row(self, message: str) -> None:
        if not self._skip_invalid:
            raise UserError(f"{message}\n--skip_invalid leaves such rows out, and lists them.")
        self._skipped += 1
        say(f"Skipped {message}")
