"""Finds and reads the runs that a report's arguments name."""

import collections
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from ...common.errors import UserError
from ...common.storage.files import absolute, matching, reach
from ...common.trees import Json
from ...workdir import record
from ...workdir.best import Ranking
from ...workdir.folder import SWEEP, Workdir
from ...workdir.logs import CURVES
from ...workdir.results import DETAILS, METRICS
from .runs import Run

BEST = "best"
_DEPTH = 2  # Enough for `runs/`, which may hold a sweep's folder of runs.
_NO_RECORD: Json = {"config": {}, "links": {}, "versions": {}, "too_long": {}}


def read_runs(folders: Sequence[epath.PathLike | Workdir]) -> list[Run]:
    """A path also stands for the runs inside it, and may end in `@STEP` or `@best`."""
    found: dict[str, tuple[Workdir, str]] = {}
    given: dict[str, list[str]] = {}
    for each in folders:
        if isinstance(each, Workdir):
            inside, choice = [each], ""
        else:
            folder, choice = split_choice(str(reach(absolute(str(each)))))
            inside = list(map(Workdir, _without_links(list(_runs_in(folder, _DEPTH)))))
        named = {f"{x}@{choice}" if choice else str(x): (x, choice) for x in inside}
        found |= named
        given[str(each)] = list(named)
    names = short_names(found)
    runs = {path: _read(names[path], *each) for path, each in found.items()}
    for argument, paths in given.items():
        # If only some of a sweep's runs lack the step, the report names those.
        if paths and not any(runs[path].results or runs[path].sweep for path in paths):
            _require_step(*found[paths[0]])
        if all(runs[path].is_empty for path in paths):
            raise UserError(
                f"{argument} has no training figures, {METRICS} or {SWEEP} to report, and holds no "
                "run that has."
            )
    return list(runs.values())


def split_choice(path: str) -> tuple[epath.Path, str]:
    """Splits `DIR@STEP` and `DIR@best`, unless a folder has that very name."""
    found = re.fullmatch(rf"(.+)@([0-9]+|{BEST})", path, re.DOTALL | re.IGNORECASE)
    if not found or reach(path).exists():
        return epath.Path(path), ""
    return epath.Path(found[1]), found[2].lower()


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Names each path by as few of its last parts as tell it from the others."""

    def endings(path: str) -> list[str]:
        parts = path.split("/")
        return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]

    options = {path: endings(path) for path in paths}
    uses = collections.Counter(ending for each in options.values() for ending in each)
    return {path: next((x for x in each if uses[x] == 1), path) for path, each in options.items()}


def _runs_in(folder: epath.Path, depth: int) -> Iterator[epath.Path]:
    """A sweep's runs lie in the config's workdir, which may hold a run of its own too."""
    if not folder.is_dir():
        return
    inside = {each.name: each for each in folder.iterdir()}
    is_run = not inside.keys().isdisjoint((record.NAME, DETAILS, SWEEP, CURVES))
    if is_run := is_run or bool(matching(folder, f"eval/step_*/*/{DETAILS}")):
        yield folder
    for name in sorted(inside, key=_in_counting_order) if depth else ():
        if not name.startswith(".") and (not is_run or (inside[name] / record.NAME).exists()):
            yield from _runs_in(inside[name], depth - 1)


def _without_links(folders: list[epath.Path]) -> list[epath.Path]:
    """A link such as `latest` is no further run, if the run that it leads to is here too."""
    links = {x: os.path.realpath(x) for x in folders if os.path.islink(x)}
    others = {os.path.realpath(x) for x in folders if x not in links}
    return [x for x in folders if links.get(x) not in others]


def _in_counting_order(name: str) -> list[int | str]:
    """Puts `2_a` before `10_a`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _read(name: str, workdir: Workdir, choice: str) -> Run:
    found, sweep = workdir.results(), workdir.sweep()
    if choice:
        step = _chosen_step(workdir, choice)
        found = [each for each in found if each.step == step]
        sweep = sweep if sweep and sweep["step"] == step else None
    own = workdir.record.for_report() if workdir.record else _NO_RECORD
    return Run(
        name=name,
        folder=workdir.path,
        is_workdir=workdir.record is not None,
        choice=choice,
        record=(found and found[-1].details["run"]) or own,
        curves=workdir.curves(),
        held_out=workdir.held_out(),
        attempts=workdir.attempts(),
        results=found,
        sweep=sweep,
    )


def _chosen_step(workdir: Workdir, choice: str) -> int | None:
    if choice != BEST:
        return int(choice)
    if not workdir.record:
        return None
    return Ranking.of(workdir, workdir.record.config).best_of(workdir.checkpoints.steps())


def _require_step(workdir: Workdir, choice: str) -> None:
    """Says why a run has no results, if a step was chosen."""
    if not choice:
        return
    if (step := _chosen_step(workdir, choice)) is None:
        raise UserError(f"{workdir} has no validated checkpoint to call the best. Give DIR@STEP.")
    steps = sorted({each.step for each in workdir.results()})
    raise UserError(
        f"{workdir} has no results for step {step}; it has {steps or 'none'}. Run "
        f"`diffcanvas eval --step={step}` on it first."
    )
