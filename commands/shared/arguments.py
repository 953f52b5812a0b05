"""Flags that several commands share."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates `--cfg.FIELD=VALUE`, in all of Abseil's spellings, from the other arguments.

    Their values stay text until a config is loaded, so that no other command imports konfig.
    """
    flags, overrides, rest = [], {}, list(argv)
    while rest:
        name, equals, value = (argument := rest.pop(0)).partition("=")
        if name.startswith("--nocfg."):
            overrides[name.removeprefix("--nocfg.")] = "False"
        elif name.startswith("--cfg."):
            if not equals:
                value = rest.pop(0) if rest and not rest[0].startswith("--") else "True"
            overrides[name.removeprefix("--cfg.")] = value
        else:
            flags.append(argument)
    return flags, overrides


def add_config(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--cfg",
        required=required,
        help="a config file or a bundled config's name; add :quick for a trial",
    )
    parser.epilog = "--cfg.FIELD=VALUE overrides a field, such as --cfg.workdir or --cfg.aux.data."


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a workdir, an export, or a checkpoint's folder or Hub id; default: --cfg.workdir",
    )
    add_run(parser)


def add_run(parser: argparse.ArgumentParser) -> None:
    add_config(parser, required=False)
    parser.add_argument(
        "--step", type=step, help="a number, or best; default: the latest; 0 is the untuned model"
    )
    parser.add_argument("--ema", action="store_true", help="take the average of the weights")


def add_sampler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sampler",
        action="append",
        metavar="'NAME(FIELD=VALUE)'",
        help="in place of the config's; train and eval take several",
    )


def add_answers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max_tokens", type=positive, help="the longest answer; default: what the canvases hold"
    )
    parser.add_argument("--temperature", type=non_negative, help="default: the sampler's own")
    parser.add_argument("--top_p", type=non_negative, help="draw from this share of the mass")


def add_quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize", choices=("int8", "fp8"), help="8-bit weights; int8 is faster on a CPU"
    )


def answers(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the given flags of `add_answers` and `add_quantize`, by their `Evaluator` fields."""
    values = {x: vars(args).get(x) for x in ("max_tokens", "temperature", "top_p", "quantize")}
    return {name: value for name, value in values.items() if value is not None}


def add_evaluators(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--eval_names", type=list_of(str), help="evaluators, separated by commas")


def add_examples(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--examples", metavar="FILE", help=purpose)
    add_columns(parser)


def add_columns(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how to read a file that is not in a usual form")
    group.add_argument("--prompt_column", metavar="C", help="several, with commas, are joined")
    group.add_argument("--response_column", metavar="C", help="with no header, a number from 1")
    group.add_argument("--rows", metavar="FIELD.FIELD", help="the path to nested rows, or a sheet")
    group.add_argument("--encoding", metavar="NAME", help="such as cp1252; default: UTF-8 or 16")


def reading(args: argparse.Namespace) -> dict[str, str | None]:
    """Returns the flags of `add_columns`, by their fields in `Task`."""
    return {x: getattr(args, x) for x in ("prompt_column", "response_column", "rows", "encoding")}


def add_distributed(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--num_processes", type=int)
    group.add_argument("--process_id", type=int)
    group.add_argument("--distributed", action="store_true", help="take these from TPU or Slurm")


def add_dataset_output(parser: argparse.ArgumentParser) -> "argparse._MutuallyExclusiveGroup":
    """Returns the group of the ways to split."""
    parser.add_argument("--out", required=True, metavar="DIR")
    split = parser.add_mutually_exclusive_group()
    split.add_argument("--eval_fraction", type=float, help="default: 0.1, or the set's own split")
    parser.add_argument("--shards", type=int, default=1, help="files for each split")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing dataset")
    return split


def step(text: str) -> int | str:
    return "best" if text.lower() == "best" else int(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def whole(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def non_negative(text: str) -> float:
    if not float(text) >= 0:  # NaN too.
        raise ValueError(text)
    return float(text)


def list_of[T](item: Callable[[str], T]) -> Callable[[str], list[T]]:
    def values(text: str) -> list[T]:
        return [item(part.strip()) for part in text.split(",")]

    return values
