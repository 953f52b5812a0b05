"""`diffcanvas lm-eval`."""

import argparse
import importlib.util
import os

from ..common.errors import UserError
from ..common.phases import Phase, say
from .shared import arguments, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument(
        "--tasks", type=arguments.list_of(str), required=True, help="separated by commas"
    )
    parser.add_argument("--include_path", metavar="DIR", help="has YAML files of your own tasks")
    parser.add_argument("--limit", type=arguments.positive, help="score each task's first so many")
    parser.add_argument("--out", metavar="DIR", help="default: a folder in the workdir")
    parser.add_argument("--num_fewshot", type=arguments.whole, help="default: each task's own")
    parser.add_argument("--apply_chat_template", action="store_true", help="use the run's prompt")
    parser.add_argument("--system_instruction", metavar="TEXT", help="stands before each prompt")
    parser.add_argument(
        "--confirm_run_unsafe_code", action="store_true", help="for tasks that run the model's code"
    )
    parser.add_argument(
        "--likelihood",
        choices=("exact", "bound"),
        help="by the encoder or the denoiser; default: exact",
    )
    parser.add_argument("--draws", type=arguments.positive, help="for a bound; default: 128")
    parser.add_argument("--eval_name", help="whose sampler to use; default: the first evaluator")
    arguments.add_sampler(parser)
    arguments.add_answers(parser)
    arguments.add_quantize(parser)


def run(args: argparse.Namespace) -> None:
    if not importlib.util.find_spec("lm_eval"):
        raise UserError('This command needs the harness: pip install ".[lm-eval]".')
    # Otherwise `datasets` reports every load to its makers, even that of a local file.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    process.start(args)
    from ..workdir.folder import Workdir
    from .shared import runs

    trained = runs.open_run(args)
    (evaluator,) = runs.with_flags(args, trained, [runs.one_sampler(args, trained)], None)
    answerer = trained.answerer(evaluator.name, **arguments.answers(args))
    if args.draws and answerer.likelihoods.kind(args.likelihood, args.draws) != "bound":
        raise UserError("--draws needs --likelihood=bound. An exact likelihood draws nothing.")
    with Phase("importing the harness"):
        from ..inference.harness.benchmarks import Benchmarks

    names: tuple[str, ...] = (
        "tasks",
        "include_path",
        "limit",
        "num_fewshot",
        "apply_chat_template",
    )
    names += ("system_instruction", "confirm_run_unsafe_code", "likelihood", "draws")
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    benchmarks = Benchmarks(**given, gen_kwargs=_generation(args))
    asked = benchmarks.run(trained, answerer, Workdir(args.out) if args.out else None)
    idle = [] if asked.scored else ["likelihood"]
    idle += [] if asked.completed else ["sampler", "max_tokens", "temperature", "top_p"]
    for flag in (flag for flag in idle if getattr(args, flag) is not None):
        say(f"Warning: --{flag} had no effect, since these tasks make no request that uses it.")


def _generation(args: argparse.Namespace) -> dict[str, object]:
    """Returns the flags for answers, under the harness's names."""
    settings = {"max_gen_toks": args.max_tokens, "top_p": args.top_p}
    if args.temperature is not None or args.top_p is not None:
        temperature = 1.0 if args.temperature is None else args.temperature
        settings |= {"temperature": temperature, "do_sample": temperature > 0}
    return {name: value for name, value in settings.items() if value is not None}
