"""`diffcanvas launch`."""

import argparse
import sys

from .shared import arguments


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
    parser.add_argument("--accelerator", metavar="TYPE=COUNT", help="such as h100=8 or tpu_v6e=16")
    parser.add_argument("--eval_accelerator", metavar="TYPE=COUNT", help="default: --accelerator")
    supply = parser.add_mutually_exclusive_group()
    supply.add_argument("--capacity", choices=("on_demand", "spot", "flex_start"))
    supply.add_argument("--reservation", metavar="NAME", help="take the machines from this one")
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
        capacity=args.capacity,
        reservation=args.reservation,
    )
    for note in launch.notes():
        print(note, file=sys.stderr)
    if not args.dry_run:
        launch.start()
        return
    print(launch.describe())
    if fault := launch.fault():
        print(f"Warning: this launch would be refused. {fault}", file=sys.stderr)
