"""`diffcanvas generate`."""

import argparse
import inspect
import typing
from collections.abc import Sequence
from typing import Any

from ..common.ranges import Seed, check_value
from . import convert
from .shared import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=arguments.positive, required=True)
    arguments.add_dataset_output(parser)
    parser.add_argument("--task", help="a built-in's name or MODULE:CLASS")
    parser.add_argument("--seed", type=int, default=0)


def add_dependent_arguments(parser: argparse.ArgumentParser, flags: Sequence[str]) -> None:
    """A flag for each further argument of the chosen task's `generate`."""
    from ..data import registry

    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument("--task", default=registry.DEFAULT)
    name = peek.parse_known_args(flags)[0].task
    task = registry.find(name)
    _, _, *options = inspect.signature(task.generate).parameters.values()
    group = parser.add_argument_group(f"with --task={name}")
    for option in options:
        # An option has a default, which gives its type. `Annotated` may give its help.
        notes = "".join(
            f"{note}; " for note in typing.get_args(option.annotation) if type(note) is str
        )
        how: dict[str, Any] = {"type": str if option.default is None else type(option.default)}
        if isinstance(option.default, bool):
            how = {"action": argparse.BooleanOptionalAction}
        help_text = f"{notes}default: {option.default}".replace("%", "%%")
        group.add_argument(f"--{option.name}", default=option.default, help=help_text, **how)
    parser.set_defaults(chosen_task=task, task_options=[option.name for option in options])


def run(args: argparse.Namespace) -> None:
    check_value("--seed", args.seed, Seed)
    options = {name: getattr(args, name) for name in args.task_options}
    task = args.chosen_task
    convert.write(args, task, task.generate(args.count, args.seed, **options))
