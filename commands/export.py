"""`diffcanvas export`."""

import argparse
import pathlib
import tempfile

from ..common.errors import UserError
from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty local folder")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), help="default: that of the base checkpoint"
    )


def run(args: argparse.Namespace) -> None:
    from etils import epath

    from ..common.files import folder_if_used
    from ..data import load_tokenizer
    from ..model.checkpoints.export import write_hub_folder
    from . import runs

    out = pathlib.Path(args.out).resolve()
    if "://" in args.out or (out.exists() and (out.is_file() or any(out.iterdir()))):
        raise UserError(f"--out={args.out} must be a local folder that is new or empty.")
    trainer = runs.open_run(args)
    base, step = trainer.model.pretrained, trainer.choose_step(args.step)
    if base is None:
        raise UserError(
            f"{trainer.workdir} was not fine-tuned from a pretrained checkpoint, so its model "
            "has no Hub format. Use the workdir itself with `diffcanvas predict`."
        )
    runs.warn_of_unused(args, trainer)
    with (
        folder_if_used(epath.Path(out.parent)),
        tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch,
    ):
        partial = pathlib.Path(scratch) / "export"
        write_hub_folder(
            partial, base.config, trainer.weights_at(step), base=base, dtype=args.dtype
        )
        tokenizer, copied = trainer.train_ds.loaded_tokenizer, list(partial.glob("tokenizer*"))
        if not copied or load_tokenizer(partial).fingerprint != tokenizer.fingerprint:
            for path in copied:
                path.unlink()
            tokenizer.save(epath.Path(partial))
        partial.replace(out)
    print(f"Wrote step {step} to {out}.")
