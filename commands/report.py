"""`diffcanvas report`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="workdirs or --out folders; DIR@STEP for one step"
    )
    parser.add_argument(
        "--out", metavar="FILE", help="default: report.html in DIR, or here if several"
    )


def run(args: argparse.Namespace) -> None:
    from ..evaluation import report

    out = args.out or report.default_place(args.folders)
    report.write(args.folders, out)
    print(f"Report: {out}")
