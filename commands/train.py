"""`diffcanvas train`."""

import argparse

from . import arguments, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, required=False)
    arguments.add_sampler(parser)
    arguments.add_distributed(parser)


def run(args: argparse.Namespace) -> None:
    process.start(args)
    from ..training import job
    from ..training.cfg import building

    job.run(*building.for_training(args.cfg, args.overrides))
