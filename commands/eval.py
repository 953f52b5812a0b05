"""`diffcanvas eval`."""

import argparse

from ..common.errors import UserError
from ..common.limits import PATIENCE_SECONDS
from .shared import arguments, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    arguments.add_evaluators(parser)
    arguments.add_sampler(parser)
    parser.add_argument(
        "--thresholds",
        type=arguments.list_of(float),
        help="also score diffusion at these, as in 1,0.9,0.5, and give the curve's AUP",
    )
    arguments.add_answers(parser)
    arguments.add_quantize(parser)
    arguments.add_examples(parser, "score this file, not the run's own data")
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
    from ..inference.source import Source
    from ..workdir import watching
    from .shared import runs

    source = Source(args.cfg, args.overrides, args.source)
    if args.follow:
        if source.published:
            raise UserError("--follow needs the workdir of a training job.")
        watching.wait_for_first_step(source.workdir, args.patience)
    trained = runs.open_run(args, source)
    used = ["tracker", "num_train_steps", "aux.epochs"] if args.follow else ["tracker"]
    session = runs.session(args, trained, used)
    if args.follow:
        trained.scoring.follow(session, args.patience)
    else:
        trained.scoring.score(session, args.out)
