"""`diffcanvas export`."""

import argparse
import contextlib
import dataclasses
import json
import pathlib
import sys
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..common.errors import UserError
from . import arguments, process

if TYPE_CHECKING:
    from etils import epath

    from ..data import CanvasDataset, Tokenizer
    from ..training import Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), help="default: that of the base checkpoint"
    )
    parser.add_argument("--adapter", action="store_true", help="only the LoRA, in PEFT's format")


def run(args: argparse.Namespace) -> None:
    process.start(args)
    from etils import epath

    from ..common import files
    from ..model.checkpoints.adapter import write_adapter
    from ..model.checkpoints.export import write_hub_folder
    from . import runs

    out = files.reach(args.out if files.is_remote(args.out) else pathlib.Path(args.out).resolve())
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out={args.out} must be a folder that is new or empty.")
    trainer = runs.open_run(args, runs_model=False)
    base, step = trainer.model.pretrained, trainer.choose_step(args.step)
    if base is None:
        raise UserError(
            f"{trainer.workdir} was not fine-tuned from a pretrained checkpoint, so its model "
            "has no Hub format. Use the workdir itself with `diffcanvas predict`."
        )
    if getattr(trainer.model.backbone, "recurrence", None):
        raise UserError(
            "The Hub's formats have no place for this run's Recurrence, without which it is "
            "another model. Use the workdir itself with `diffcanvas predict`."
        )
    if args.adapter and (args.dtype or not trainer.model.lora):
        raise UserError("--adapter writes a run's LoRA, in float32. It needs one, and no --dtype.")
    runs.warn_of_unused(args, trainer)
    with _staging(out) as partial:
        weights, settings = trainer.weights_at(step, ema=args.ema), _settings(trainer, step)
        settings["diffcanvas"] |= {"ema": True} if args.ema else {}
        if args.adapter:
            write_adapter(partial, weights, base)
            (partial / "diffcanvas.json").write_text(json.dumps(settings["diffcanvas"], indent=2))
        else:
            write_hub_folder(
                partial, base.config, weights, base=base, dtype=args.dtype, settings=settings
            )
        _add_tokenizer(epath.Path(partial), trainer.train_ds.loaded_tokenizer)
    print(f"Wrote {'the averaged weights of ' * args.ema}step {step} to {out}.")
    if not _follows_chat_template(ds := trainer.train_ds):
        print(f"Its chat template alone does not give the run's prompt, {ds.prompt.template!r}.")


def _follows_chat_template(ds: "CanvasDataset") -> bool:
    from ..data.tokenizing import chat

    with contextlib.suppress(UserError):
        tokenizer = ds.loaded_tokenizer
        return not tokenizer.chat_template or ds.prompt == chat.prompt_for(tokenizer)
    return False


def _settings(trainer: "Trainer", step: int) -> dict[str, Any]:
    """How the weights were trained, and so should be asked. `transformers` reads the first."""
    ds, base = trainer.train_ds, trainer.model.pretrained
    sizes = {name: getattr(ds, name) for name in ("prompt_len", "num_canvases", "canvas_size")}
    origin = {"step": step, "base_revision": base and base.revision}
    return {
        "canvas_length": ds.canvas_size,
        "diffcanvas": {"prompt": dataclasses.asdict(ds.prompt), **sizes, **origin},
    }


@contextlib.contextmanager
def _staging(out: "epath.Path") -> Iterator[pathlib.Path]:
    """A local folder that becomes `out`. A failure leaves nothing there."""
    from ..common import files

    beside = None if files.is_remote(out) else out.parent
    with (
        files.folder_if_used(out.parent),
        tempfile.TemporaryDirectory(dir=beside, prefix=f".{out.name}.") as scratch,
    ):
        yield (partial := pathlib.Path(scratch) / "export")
        if beside:
            partial.replace(out)
            return
        try:  # Nothing loads a folder that lacks its config, so that goes last.
            for path in sorted(
                partial.iterdir(), key=lambda path: path.name.endswith("config.json")
            ):
                files.copy(path, out / path.name)
        except BaseException:
            with contextlib.suppress(Exception):  # It would hide the first error.
                out.rmtree()
            raise


def _add_stop_tokens(folder: "epath.Path", stops: tuple[int, ...]) -> None:
    """`generate` in `transformers` takes them from this file, and never from the tokenizer."""
    path = folder / "generation_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(settings | {"eos_token_id": stops}, indent=2))


def _add_tokenizer(folder: "epath.Path", tokenizer: "Tokenizer") -> None:
    """The base's files, which the folder has by now, stay as far as they are true of the run."""
    from ..data import load_tokenizer

    _add_stop_tokens(folder, tokenizer.stop_tokens)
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
