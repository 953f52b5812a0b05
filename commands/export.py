"""`diffcanvas export`."""

import argparse

from .shared import arguments, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), help="default: that of the base checkpoint"
    )
    parser.add_argument("--adapter", action="store_true", help="only the LoRA, in PEFT's format")


def run(args: argparse.Namespace) -> None:
    process.start(args)
    from ..inference import export
    from ..inference.run import Run
    from ..inference.source import Source
    from .shared import runs

    out = export.destination(args.out)
    trained = Run(Source(args.cfg, args.overrides), args.step, ema=args.ema, runs_model=False)
    runs.warn_of_unused(args, trained, ["evals", "seed", "eval_ds.batch_size"])
    export.write(trained, out, dtype=args.dtype, adapter=args.adapter)
    print(f"Wrote {'the averaged weights of ' if args.ema else ''}step {trained.step} to {out}.")
    if not export.follows_chat_template(ds := trained.parts.train_ds):
        print(f"Its chat template alone does not give the run's prompt, {ds.prompt.template!r}.")
