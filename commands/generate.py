"""`diffcanvas generate`."""

import argparse

from . import arguments, convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=arguments.positive, required=True)
    arguments.add_dataset_output(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--easy_share", type=float, default=0.5, help="the rest are minimal (default: 0.5)"
    )
    parser.add_argument(
        "--climb", type=int, default=0, help="hill-climbing steps that make minimal puzzles harder"
    )


def run(args: argparse.Namespace) -> None:
    from ..data.sudoku import Generated, Sudoku

    puzzles = Generated(
        count=args.count, seed=args.seed, easy_share=args.easy_share, climb=args.climb
    )
    convert.write(args, Sudoku(), puzzles.chunks())
