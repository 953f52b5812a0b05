"""`diffcanvas train`."""

import argparse

from . import arguments, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, required=True)
    arguments.add_sampler(parser)
    arguments.add_distributed(parser)


def run(args: argparse.Namespace) -> None:
    process.start(args)
    from ..training import configuration

    configuration.resolve(configuration.load_for_workdir(args.cfg, args.overrides)).train()
