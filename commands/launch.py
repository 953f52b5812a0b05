"""`diffcanvas launch`."""

import argparse

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, required=True)
    parser.add_argument("--executor", choices=("local", "vertex", "kubernetes"), default="local")
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="FIELD=A,B",
        help="a work unit for each value; repeat it for a grid",
    )
    parser.add_argument("--accelerator", metavar="TYPE=COUNT", help="such as h100=8 or tpu_v5e=4")
    parser.add_argument("--eval_accelerator", metavar="TYPE=COUNT", help="default: --accelerator")
    parser.add_argument("--image", help="a pushed container image; default: build one from docker/")
    parser.add_argument("--region", default="us-central1", help="of Vertex AI")
    parser.add_argument("--dry_run", action="store_true", help="print the jobs and contact nothing")


def run(args: argparse.Namespace) -> None:
    from ..launching import experiment, points

    launch = experiment.Launch(
        points=points.expand(args.cfg, args.overrides, args.sweep, cloud=args.executor != "local"),
        executor=args.executor,
        accelerator=args.accelerator,
        eval_accelerator=args.eval_accelerator or args.accelerator,
        image=args.image,
        region=args.region,
    )
    if args.dry_run:
        print(launch.describe())
    else:
        launch.start()
