"""`diffcanvas chat`."""

import argparse
import secrets

from .shared import arguments, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--eval_name", help="whose sampler to use; default: the first evaluator")
    arguments.add_sampler(parser)
    arguments.add_answers(parser)
    arguments.add_quantize(parser)
    parser.add_argument("--system", help="the system turn; default: the run's")
    parser.add_argument("--seed", type=int, help="default: random, if there is a temperature")


def run(args: argparse.Namespace) -> None:
    process.start(args)
    from ..inference.chat import Chat
    from .shared import runs

    trained = runs.open_run(args)
    (evaluator,) = runs.with_flags(args, trained, [runs.one_sampler(args, trained)], None)
    answerer = trained.answerer(evaluator.name, **arguments.answers(args))
    is_random = args.seed is None and evaluator.draws
    Chat(answerer, args.system, lambda: secrets.randbits(32) if is_random else args.seed).run()
