"""`diffcanvas eval`."""

import argparse
from collections.abc import Iterable

from ..common.errors import UserError
from ..common.limits import PATIENCE_SECONDS
from . import arguments, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    arguments.add_evaluators(parser)
    arguments.add_sampler(parser)
    arguments.add_examples(parser, "score this file, not the config's data")
    parser.add_argument("--out", metavar="DIR", help="default: a folder in the workdir")
    parser.add_argument("--follow", action="store_true", help="score each checkpoint as it appears")
    parser.add_argument(
        "--patience",
        type=arguments.non_negative,
        default=PATIENCE_SECONDS,
        metavar="SECONDS",
        help="how long --follow waits while no job is training there; default: %(default)s",
    )
    arguments.add_distributed(parser)


def run(args: argparse.Namespace) -> None:
    if args.follow and (args.out or args.step is not None):
        raise UserError("--follow scores every step into the workdir; drop --step and --out.")
    process.start(args)
    from ..training import configuration, follow
    from . import runs

    if args.follow:
        workdir = args.overrides.get("workdir")
        workdir = workdir or configuration.load_run(args.cfg, args.overrides).workdir
        follow.wait_for_first_step(workdir, args.patience)
    trainer = runs.open_run(args)
    steps: Iterable[int]
    if args.follow:
        from_the_record = not args.cfg and "num_train_steps" not in args.overrides
        steps = follow.new_steps(
            trainer.workdir, trainer.num_train_steps, args.patience, open_ended=from_the_record
        )
    else:
        steps = [trainer.choose_step(args.step)]
    session = runs.admit(args, trainer, args.eval_names, args.examples)
    with trainer.tracking("eval"):
        trainer.score(session, steps, args.out, ema=args.ema)
