"""`diffcanvas report`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="DIR",
        help="workdirs, --out folders, or folders of them; DIR@STEP or DIR@best for one step",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        help=".html for the page, or .csv, .md or .tex for the table of results; default: "
        "report.html in DIR, or here if several",
    )


def run(args: argparse.Namespace) -> None:
    from ..evaluation import report

    out = args.out or report.default_place(args.folders)
    report.write(args.folders, out)
    print(f"Report: {out}")
