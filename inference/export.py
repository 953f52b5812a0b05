"""Writes a fine-tuned run as a Hub-format folder, or as a PEFT adapter."""

import contextlib
import json
import pathlib
import sys
import tempfile
from collections.abc import Iterator

from etils import epath

from ..common.errors import UserError
from ..common.phases import Phase, say
from ..common.storage import files
from ..common.trees import Json
from ..data import Tokenizer, load_tokenizer
from ..data.batching.tokenized import TokenizedDataset
from ..data.tokenizing import chat
from ..model.backbone import abilities_of
from ..model.checkpoints.adapter import write_adapter
from ..model.checkpoints.export import write_hub_folder
from . import published, usage
from .parts import is_likelihood
from .run import Run


def destination(name: str) -> epath.Path:
    out = files.reach(name if files.is_remote(name) else pathlib.Path(name).resolve())
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out={name} must be a folder that is new or empty.")
    return out


def write(run: Run, out: epath.Path, *, dtype: str | None, adapter: bool) -> None:
    model = run.parts.model
    if run.source.published:
        raise UserError(f"{run.source.published.source} is no run, and needs no export.")
    if (base := model.pretrained) is None:
        raise UserError(
            f"{run.workdir} was not fine-tuned from a pretrained checkpoint, so its model has no "
            "Hub format. Use the workdir itself with `diffcanvas predict`."
        )
    if (abilities := abilities_of(model.backbone)).recurrence:
        raise UserError(
            "The Hub's formats have no place for this run's Recurrence, without which it is "
            "another model. Use the workdir itself with `diffcanvas predict`."
        )
    if adapter and (dtype or not model.lora):
        raise UserError("--adapter writes a run's LoRA, in float32. It needs one, and no --dtype.")
    ds, own = run.parts.train_ds, _settings(run, base.revision)
    with _staging(out) as partial, Phase("exporting"):
        if adapter:
            write_adapter(partial, run.weights, base)
            (partial / published.ADAPTER_SETTINGS).write_text(json.dumps(own, indent=2))
        else:
            fields = {"canvas_length": ds.canvas_size, "diffcanvas": own}
            if not abilities.is_causal:  # A flag may have named it.
                fields["mask_token_id"] = abilities.mask_token
            write_hub_folder(
                partial, base.config, run.weights, base=base, dtype=dtype, settings=fields
            )
        ending = {"stop_tokens": ds.admission.replies.stop_tokens}
        _add_tokenizer(epath.Path(partial), ds.loaded_tokenizer.with_special(ending))


def follows_chat_template(ds: TokenizedDataset) -> bool:
    with contextlib.suppress(UserError):
        tokenizer = ds.loaded_tokenizer
        return not tokenizer.chat_template or ds.prompt == chat.prompt_for(tokenizer)
    return False


def _settings(run: Run, revision: str | None) -> Json:
    """Says how the weights were trained, and so how they should be prompted and sampled."""
    origin = {"step": run.step, "base_revision": revision} | ({"ema": True} if run.ema else {})
    settings: Json = usage.record(run.parts) | origin
    for node in filter(is_likelihood, (run.source.config.get("evals") or {}).values()):
        settings["likelihood"] = {name: node[name] for name in usage.OF_LIKELIHOOD if name in node}
    if left_out := [name for name in run.parts.evals if name not in settings["evaluators"]]:
        say(f"The export leaves out {', '.join(left_out)}, since it can hold no code of your own.")
    return settings


@contextlib.contextmanager
def _staging(out: epath.Path) -> Iterator[pathlib.Path]:
    """Yields a local folder that becomes `out`. A failure leaves nothing there."""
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
            for path in sorted(partial.iterdir(), key=lambda x: x.name.endswith("config.json")):
                files.copy(path, out / path.name)
        except BaseException:
            with contextlib.suppress(Exception):  # It would hide the first error.
                out.rmtree()
            raise


def _add_stop_tokens(folder: epath.Path, stops: tuple[int, ...]) -> None:
    """`generate` in `transformers` takes them from this file, and never from the tokenizer."""
    path = folder / "generation_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(settings | {"eos_token_id": stops}, indent=2))


def _add_tokenizer(folder: epath.Path, tokenizer: Tokenizer) -> None:
    """Keeps the files that were copied from the base, as far as they are true of the run."""
    _add_stop_tokens(folder, tokenizer.stop_tokens)
    copied = files.matching(folder, "tokenizer*")
    base = load_tokenizer(folder) if copied else None
    if base and list(base.pieces) != list(tokenizer.pieces):
        for path in copied:
            path.unlink()
    elif base and _usage(base) == _usage(tokenizer):
        return
    tokenizer.save(folder)
    written = load_tokenizer(folder) if files.matching(folder, "tokenizer*") else tokenizer
    if written.special_ids != tokenizer.special_ids:
        print(
            f"Warning: the exported files cannot express the run's {tokenizer.special_ids}. Pass "
            "those to whatever loads the export.",
            file=sys.stderr,
        )


def _usage(tokenizer: Tokenizer) -> object:
    return tokenizer.special_ids, tokenizer.chat_template
