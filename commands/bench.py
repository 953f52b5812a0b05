"""`diffcanvas bench`."""

import argparse
import dataclasses

from .shared import arguments, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--out", metavar="DIR", help="default: the workdir")
    parser.add_argument("--eval_name", help="whose sampler to use; default: the first evaluator")
    arguments.add_sampler(parser)
    arguments.add_answers(parser)
    arguments.add_examples(parser, "draw requests from this file")
    counts = arguments.list_of(arguments.positive)
    parser.add_argument("--concurrency", type=counts, help="default: 1,2,4,8,16,32,64")
    parser.add_argument(
        "--rates",
        type=arguments.list_of(float),
        help="a second; default: from the measured capacity",
    )
    parser.add_argument("--variants", type=arguments.list_of(str), help="fp8,int8,chunked_prefill")
    parser.add_argument(
        "--requests", type=arguments.positive, help="for a point and seed; default: 24"
    )
    parser.add_argument("--ttft_limit_ms", type=arguments.non_negative, default=1000.0)
    parser.add_argument("--token_limit_ms", type=arguments.non_negative, default=100.0)


def run(args: argparse.Namespace) -> None:
    process.start(args)
    from ..evaluation import provenance, report, terminal
    from ..evaluation.sweep import Sweep
    from ..evaluation.throughput import Limits
    from ..workdir.folder import REPORT, Workdir
    from .shared import runs

    given = {name: getattr(args, name) for name in ("concurrency", "rates", "variants", "requests")}
    limits = Limits(ttft_ms=args.ttft_limit_ms, time_per_token_ms=args.token_limit_ms)
    sweep = Sweep(limits=limits, **{name: value for name, value in given.items() if value})
    trained = runs.open_run(args)
    evaluator, pool = runs.one_request(args, trained, args.examples)
    seeds = tuple((evaluator.seed + offset) % 2**32 for offset in sweep.seeds)
    measured = dataclasses.replace(sweep, seeds=seeds).run(evaluator, trained.weights, pool)
    data = provenance.of(provenance.listed(pool.examples), evaluator.ds, args.examples)
    measured |= {"step": trained.step, "ema": args.ema, "data": dataclasses.asdict(data)}
    out = Workdir(args.out) if args.out else trained.source.workdir
    path = out.write_sweep(measured)
    report.write([out], out.path / REPORT)
    terminal.print_sweep(measured)
    print(f"Sweep: {path}\nReport: {out.path / REPORT}")
