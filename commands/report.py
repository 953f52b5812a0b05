"""`diffcanvas report`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="workdirs, or --out folders")
    parser.add_argument(
        "--out", metavar="FILE", help="default: report.html in DIR, or here if several"
    )


def run(args: argparse.Namespace) -> None:
    from etils import epath

    from ..evaluation import report

    out = args.out or epath.Path(args.folders[0] if len(args.folders) == 1 else ".") / report.NAME
    report.write(args.folders, out)
    print(f"Report: {out}")
