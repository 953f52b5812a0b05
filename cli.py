"""The `diffcanvas` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from diffcanvas.commands.shared import process
from diffcanvas.commands.shared.arguments import split_overrides
from diffcanvas.common.errors import UserError, explaining_a_full_disk

_COMMANDS = {
    "train": "Start a run from a config, or continue one, and evaluate the last step.",
    "eval": "Score a saved step.",
    "predict": "Answer the prompts in a file.",
    "chat": "Talk to a model in the terminal, and watch its answers form.",
    "serve": "Serve a model over an OpenAI-compatible API.",
    "lm-eval": "Score a model on the benchmarks of lm-evaluation-harness.",
    "convert": "Check files of examples and write them as a dataset.",
    "generate": "Write a dataset of a task's seeded examples.",
    "check": "Admit a config's whole dataset, with no model.",
    "plan": "Compile a config for a GPU or TPU, and show its memory and FLOPs.",
    "export": "Write a fine-tuned model as a Hub-format folder.",
    "bench": "Sweep concurrency and arrival rate through the sampler.",
    "report": "Write a page or a table about one run or several.",
    "launch": "Start train and evaluation jobs with XManager.",
    "doctor": "Show the devices, and check this machine's kernels.",
}


def run(argv: Sequence[str]) -> None:
    """Runs a command in this process. A user's mistake is a `UserError`."""
    flags, overrides = split_overrides(argv)
    parser = argparse.ArgumentParser(prog="diffcanvas", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        module = importlib.import_module(f"diffcanvas.commands.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
        if flags[:1] == [name] and hasattr(module, "add_dependent_arguments"):
            module.add_dependent_arguments(command, flags[1:])
    # Without `intermixed`, a flag after an optional SOURCE would end the positional arguments.
    chosen = commands.choices.get(flags[0]) if flags else None
    args = chosen.parse_intermixed_args(flags[1:]) if chosen else parser.parse_args(flags)
    if overrides and "cfg" not in args:
        parser.error(f"this command takes no --cfg.{next(iter(overrides))}")
    samplers = getattr(args, "sampler", None)  # First, so that overrides reach their evaluators.
    args.overrides = {"samplers": repr(samplers)} | overrides if samplers else overrides
    if thresholds := getattr(args, "thresholds", None):  # Last, so that its copies have them all.
        args.overrides["thresholds"] = repr(thresholds)
    from diffcanvas.common.storage import buckets

    with buckets.explaining(), explaining_a_full_disk():
        args.run(args)


def main(argv: Sequence[str] | None = None) -> None:
    process.quieten()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        run(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:
        os._exit(141)
    except (UserError, OSError) as error:
        process.fail(f"Error: {error}")
    except KeyboardInterrupt:
        process.fail("Interrupted.", 130)


if __name__ == "__main__":
    main()
