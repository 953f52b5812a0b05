"""Finds the run or checkpoint that a command's flags name, and the config to build it from."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from kauldron import konfig

from ..common.errors import UserError
from ..common.trees import Json, by_name, differing, is_under
from ..training.cfg import files, overrides, recorded, references
from ..training.cfg.continuing import NoOriginError
from ..workdir.folder import Workdir
from . import published
from .hosting import importing_the_trainer

_MAIN_WORKDIR = "runs/sudoku"
_TRAINING_ONLY = ("schedules", "optimizer", "checkpointer")
_ALWAYS_USED = ("workdir", "sharding", "mesh", "model.backbone", "model.pretrained")


class Source:
    """A model's place and the flags. If a workdir holds a run, a config file only says where it is.

    Args:
      name: the value of `--cfg`. Without a run, that config describes the untuned model.
      place: a workdir, an export, or a checkpoint's folder or Hub id. It replaces `--cfg.workdir`.

    Attributes:
      published: is set for an export or a checkpoint. `workdir` then holds only results.
    """

    def __init__(self, name: str | None, flags: recorded.Flags, place: str | None = None) -> None:
        if place is not None and "workdir" in flags:
            raise UserError(f"Give either {place} or --cfg.workdir.")
        is_remote = place is not None and published.is_on_hub(place)
        flags = flags if place is None else {**flags, "workdir": place}
        self.name, self.flags, self._file, self._fault = name, flags, None, None
        self.published = None
        if is_remote or ("workdir" in flags and published.is_folder(flags["workdir"])):
            if name:
                raise UserError(f"{flags['workdir']} is no workdir, and takes no --cfg={name}.")
            self.published = published.Published(flags["workdir"])
            self._file = self.published.config({f: x for f, x in flags.items() if f != "workdir"})
        elif name:
            self._file, self._fault = _from_file(name, flags)
        home = files.default_workdir(name) if name else _MAIN_WORKDIR
        home = self._file.workdir if self._file else flags.get("workdir", home)
        self.workdir = Workdir(home)
        if not (name or "workdir" in flags or self.workdir.checkpoints.steps()):
            raise UserError("Name a run with --cfg.workdir=DIR, or its config with --cfg=FILE.")

    @functools.cached_property
    def cfg(self) -> konfig.ConfigDict:
        if self._fault and not self.workdir.checkpoints.steps():
            raise self._fault
        if self._file is None or self.workdir.checkpoints.steps():
            return recorded.from_record(self.workdir, self.flags, _TRAINING_ONLY)
        return self._file

    @property
    def as_given(self) -> Json:
        return references.to_json(self.cfg)

    @functools.cached_property
    def config(self) -> Json:
        """Has what a training job would fill in from the data, where a command depends on that.

        An untuned model then answers as its run will, and `eval --follow` knows the last step.
        """
        is_untuned = not self.workdir.run
        if self.cfg.train_ds.get("bagz_path") if is_untuned else "aux.epochs" in self.flags:
            with importing_the_trainer():
                from ..training.cfg import building

            with contextlib.suppress(UserError):  # The command may have no use for that data.
                building.complete(self.cfg, self.workdir)
        return self.as_given

    def without_effect(self, used: Sequence[str], unused: Sequence[str] = ()) -> Iterator[str]:
        """Yields a warning for each flag that changes only fields which the caller does not read.

        It is no error, so that a script can give every command the flags that it trained with.

        Args:
          used, unused: the fields that the caller reads, and those among them that it does not.
        """
        if not (run := self.workdir.run):
            return
        used, changed = (*used, *_ALWAYS_USED), differing(by_name(run.config), by_name(self.config))
        for field in self.flags:
            reached = [n for n in changed if is_under(n, [field, *run.links.get(field, ())])]
            if reached and not any(is_under(n, used) and not is_under(n, unused) for n in reached):
                yield f"cfg.{field} has no effect here, since this command does not use it."
        with contextlib.suppress(UserError):
            in_file = references.to_json(self._file) if self._file else self.config
            if _evaluators(in_file) != _evaluators(self.config):
                yield (
                    f"cfg={self.name} only names the workdir. The evaluators are those in the "
                    "run's record, and flags can change them."
                )


def _from_file(
    name: str, flags: recorded.Flags
) -> tuple[konfig.ConfigDict | None, UserError | None]:
    """Returns a file's config, and a fault that matters only if its workdir holds no run."""
    needed = (f for f in flags if f in ("workdir", "warm_start") or f.startswith(overrides.ARGS))
    try:
        cfg = files.load(name, {field: flags[field] for field in needed})
    except NoOriginError as error:
        return None, error
    try:
        overrides.apply_all(cfg, flags)
    except UserError as error:  # The flag may name a field that only the record has.
        return cfg, error
    return cfg, None


def _evaluators(config: Json) -> Json:
    return by_name({"evals": config.get("evals") or {}})
