"""`Workdir`, the one object through which a run's folder is read and written."""

import contextlib
import dataclasses
import functools
import json
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self

import numpy as np
from etils import epath

from ..common.storage import lock
from ..common.storage.files import (
    absolute,
    folder_if_used,
    matching,
    move,
    reach,
    write_atomically,
    write_lines,
)
from ..common.storage.versions import read_plain, read_versioned
from ..common.trees import Json, short_hash
from . import logs, migrations, record, results
from .progress import Progress
from .record import Record

if TYPE_CHECKING:
    from .checkpoints import Checkpoints

REPORT, SWEEP = "report.html", "sweep.json"
SIDE_EVENTS = "events"  # TensorBoard's, for other examples or settings than an evaluator's first.
_SERIES, _PROMPTS = "series.json", "trained_prompts.bin"
_EVENTS = "events.out.tfevents.*"
_TOKENIZER = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja")


class Workdir:
    """A run's folder, on disk or in a bucket. A folder from `--out` has only results.

    Everything that it returns is in the latest format. The record is read once.
    """

    def __init__(self, path: epath.PathLike) -> None:
        self.path = reach(absolute(path))
        self._is_writer, self._check_lock = True, lambda: None

    def __str__(self) -> str:
        return str(self.path)

    @functools.cached_property
    def checkpoints(self) -> "Checkpoints":
        from .checkpoints import Checkpoints  # It imports JAX, which a report does not need.

        return Checkpoints(self.path)

    @functools.cached_property
    def record(self) -> Record | None:
        """The record of the last job that started here, even if that job never saved."""

        def parse(version: int, fields: Json) -> Record:
            if version < 2:
                fields = migrations.record_from_1(fields, lambda name: read_plain(self.path / name))
            return Record(**migrations.record_from_2(fields) if version < 3 else fields)

        path = self.path / record.NAME
        return read_versioned(path, record.FORMAT_VERSION, parse) if path.exists() else None

    @functools.cached_property
    def run(self) -> Record | None:
        """The record of the run that this folder holds. Without a checkpoint it holds none."""
        return self.record if self.checkpoints.steps() else None

    @property
    def run_id(self) -> str:
        """The record's. A record that has none is known by its place."""
        return (self.record and self.record.run_id) or f"{zlib.crc32(str(self).encode()):08x}"

    @contextlib.contextmanager
    def held(self, *, is_writer: bool) -> Iterator[Self]:
        """Locks the folder for a training job. Of its processes, only the writer writes here."""
        self._is_writer = is_writer
        with contextlib.ExitStack() as stack:
            if is_writer:
                stack.enter_context(folder_if_used(self.path))
                self._check_lock = stack.enter_context(lock.exclusive(self.path))
            yield self

    def may_write(self) -> bool:
        """Whether this process writes. It raises if the job has lost its lock."""
        self._check_lock()
        return self._is_writer

    def write_record(self, new: Record) -> None:
        fields = {"format_version": record.FORMAT_VERSION} | dataclasses.asdict(new)
        if self.may_write():
            write_atomically(self.path / record.NAME, json.dumps(fields, indent=1))
        self.record = new

    def trained_prompts(self) -> np.ndarray | None:
        """The sorted `Task.prompt_keys` of all that the run and its warm start have trained on."""
        path = self.path / _PROMPTS
        return np.frombuffer(path.read_bytes(), "<u8") if self.run and path.exists() else None

    def write_trained_prompts(self, keys: np.ndarray) -> None:
        if self.may_write():
            write_atomically(self.path / _PROMPTS, keys.astype("<u8").tobytes())

    def progress(self, step: int, name: str, *, is_writer: bool) -> Progress:
        return Progress(self.result_folder(step, "unfinished") / name, is_writer=is_writer)

    def write_log(self, name: str, rows: Iterable[logs.Row]) -> None:
        if self.may_write():
            write_lines(self.path / name, rows)

    def curves(self) -> list[logs.Row]:
        """Returns the training figures."""
        return migrations.curves(logs.read_rows(self.path / logs.CURVES, may_be_torn=True))

    def held_out(self) -> list[logs.Row]:
        """Returns all that the training job's evaluators measured."""
        return logs.read_rows(self.path / logs.HELD_OUT, may_be_torn=True)

    def attempts(self) -> list[logs.Row]:
        return logs.read_rows(self.path / logs.ATTEMPTS, may_be_torn=True)

    def add_held_out(self, step: int, figures: logs.Row, keys: dict[str, str]) -> None:
        rows = {row["step"]: row for row in self.held_out()}
        row = rows.get(step, {"step": step})
        rows[step] = row | figures | {logs.KEYS: row.get(logs.KEYS, {}) | keys}
        self.write_log(logs.HELD_OUT, rows.values())

    def results(self) -> list[results.Result]:
        """Returns the evaluations, in order of step and then of age."""
        found = matching(self.path, results.METRICS)
        found += matching(self.path, f"eval/*/*/{results.METRICS}")
        config = self.record.config if self.record else {}
        read = (results.read(path.parent, config) for path in found)
        return sorted(read, key=lambda result: (result.step, result.details["first_time"]))

    def result_folder(self, step: int, name: str) -> epath.Path:
        return self.path / "eval" / f"step_{step}" / name

    def make_room(self, step: int, key: str) -> None:
        """Moves a different result from the top of an `--out` folder into its `eval/`."""
        held = results.find(self.path)
        if held and (held.step, held.details["key"]) != (step, key):
            name = f"{held.details['dataset']}-{held.details['key'] or short_hash(held.details)}"
            for path in held.files():
                move(path, self.result_folder(held.step, name) / path.name)

    def sweep(self) -> Json | None:
        """Returns the latest load sweep."""

        def parse(version: int, fields: Json) -> Json:
            if version < 2:
                fields = migrations.sweep_from_1(fields)
            return migrations.sweep_from_2(fields) if version < 3 else fields

        path = self.path / SWEEP
        return read_versioned(path, results.FORMAT_VERSION, parse) if path.exists() else None

    def write_sweep(self, sweep: Json) -> epath.Path:
        """Returns the file. The sweep that it held before is kept in `sweeps/`."""
        if (path := self.path / SWEEP).exists():
            earlier = path.read_text()
            write_atomically(self.path / "sweeps" / f"{short_hash(earlier)}.json", earlier)
        fields = {"format_version": results.FORMAT_VERSION} | sweep
        write_atomically(path, json.dumps(fields, indent=1))
        return path

    def claim_events(
        self, homes: Iterable[epath.Path], evaluator: str, key: str, step: int, *, redo: bool
    ) -> epath.Path:
        """Returns the first of `homes` whose folder for an evaluator's events can take this step.

        TensorBoard drops a curve's later points when it meets an earlier or equal step. So a folder
        holds one series, which `key` identifies, in order of step. Its `series.json` says which.

        Args:
          redo: a resumed job is repeating its lost steps, whose points are meant to be dropped.
        """
        for home in homes:
            if (path := home / evaluator / _SERIES).exists():
                held = read_plain(path)
                if held["key"] == key and (redo or held["step"] <= step):
                    break
            elif not matching(path.parent, _EVENTS):
                break
        self._check_lock()
        write_atomically(path, json.dumps({"key": key, "step": step}))
        return home

    def rewind(self, step: int | None) -> epath.Path | None:
        """Leaves only what belongs to the checkpoint that a job starts from, or to none.

        Results of later steps, or all that a job without a checkpoint left, are moved into a
        folder under `abandoned/`. Returns that folder, if anything was moved.
        """
        if not self.may_write():
            return None
        if step is None:
            paths = list(self._leftovers())
        else:
            rows = self.held_out()
            if any(row["step"] > step for row in rows):
                self.write_log(logs.HELD_OUT, (x for x in rows if x["step"] <= step))
            steps = {x: x.name.removeprefix("step_") for x in matching(self.path, "eval/step_*")}
            paths = [path for path, at in steps.items() if at.isdigit() and int(at) > step]
        now = f"{time.strftime('%Y%m%d-%H%M%S')}-{short_hash(time.time())}"
        aside = self.path / "abandoned" / now
        for path in paths:
            move(path, aside / path.relative_to(self.path))
        return aside if paths else None

    def _leftovers(self) -> Iterator[epath.Path]:
        """Yields what jobs have written here, and any other file that a job would overwrite."""
        names = [logs.CURVES, logs.HELD_OUT, "checkpoints/saved_steps.json", *_TOKENIZER]
        names += [SWEEP, REPORT, _PROMPTS, logs.ATTEMPTS]
        if had_job := (self.path / record.NAME).exists():
            names += ["sweeps", SIDE_EVENTS, record.NAME]
        # A job writes events only beside a record. An evaluation marks its own with a series.
        for folder in {path.parent for path in matching(self.path, f"*/{_EVENTS}")}:
            series = matching(folder, _SERIES)
            if had_job or series:
                yield from (*matching(folder, _EVENTS), *series)
        yield from matching(self.path, "eval/step_*")
        yield from (self.path / name for name in names if (self.path / name).exists())
