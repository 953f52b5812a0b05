"""`diffcanvas export`."""

import argparse
import pathlib
import sys
import tempfile
from typing import TYPE_CHECKING

from ..common.errors import UserError
from . import arguments

if TYPE_CHECKING:
    from etils import epath

    from ..data import Tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty local folder")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), help="default: that of the base checkpoint"
    )


def run(args: argparse.Namespace) -> None:
    from etils import epath

    from ..common.files import folder_if_used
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
        _add_tokenizer(epath.Path(partial), trainer.train_ds.loaded_tokenizer)
        partial.replace(out)
    print(f"Wrote step {step} to {out}.")


def _add_tokenizer(folder: "epath.Path", tokenizer: "Tokenizer") -> None:
    """The base's files, which the folder has by now, stay as far as they are true of the run."""
    from ..data import load_tokenizer

    copied = list(folder.glob("tokenizer*"))
    base = load_tokenizer(folder) if copied else None
    if base and list(base.pieces) != list(tokenizer.pieces):
        for path in copied:
            path.unlink()
    elif base and base.special_ids == tokenizer.special_ids:
        return
    tokenizer.save(folder)
    written = load_tokenizer(folder) if any(folder.glob("tokenizer*")) else tokenizer
    if written.special_ids != tokenizer.special_ids:
        print(
            f"Warning: the exported files cannot express the run's {tokenizer.special_ids}. Pass "
            "those to whatever loads the export.",
            file=sys.stderr,
        )
