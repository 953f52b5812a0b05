"""`diffcanvas train`."""

import argparse

from ..common.phases import Phase
from ..inference.hosting import importing_the_trainer
from .shared import arguments, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, required=False)
    arguments.add_sampler(parser)
    arguments.add_distributed(parser)


def run(args: argparse.Namespace) -> None:
    process.start(args)
    from ..training.cfg import recorded

    cfg = recorded.for_job(args.cfg, args.overrides)
    with importing_the_trainer():
        from ..training import job
        from ..training.cfg import building

    with Phase("reading the config"):
        recipe, settings = building.for_training(cfg, args.overrides, is_recorded=not args.cfg)
    job.run(recipe, settings)
