"""`report.html`, one offline page about some runs, and their summary table in other formats.

`folders` reads the runs. `seeds` groups those that differ only in their seed, `sets` sorts their
evaluations by the examples, and `pooled` takes a group's together. Each module in `sections/` turns
them into one section's tables and charts, which the templates in `page/` lay out.
"""

import functools
import os
from collections.abc import Sequence

import jinja2
from etils import epath

from ...common.errors import UserError
from ...common.storage.files import write_atomically
from ...workdir.folder import REPORT, Workdir
from .. import terminal
from . import charts, table_files, terms
from .folders import read_runs, split_choice
from .sections import accuracy, answers, comparison, compute, curves, figures, load_sweep
from .seeds import SeedGroup, group_by_seed
from .sets import group_by_set
from .summary import Summary

_LIMIT = 9_000_000  # Bytes. The lists of answers get what the rest of the page leaves.
_LEAST_FOR_ANSWERS, _MOST_FOR_TRACES = 500_000, 3_000_000
_PAGES = (".html", ".htm")


def default_place(folders: Sequence[str]) -> epath.Path:
    """A page about one whole folder goes into that folder, and any other into the current one."""
    whole = len(folders) == 1 and not split_choice(folders[0])[1]
    return epath.Path(folders[0] if whole else ".") / REPORT


def write(folders: Sequence[epath.PathLike | Workdir], out: epath.PathLike) -> None:
    """The suffix of `out` chooses between the page and the table's formats."""
    suffix = epath.Path(out).suffix.lower()
    if suffix not in (*_PAGES, *table_files.FORMATS):
        raise UserError(
            f"The name {out} does not say what to write. End it with .html for the page, or with "
            f"one of {', '.join(table_files.FORMATS)} for the table."
        )
    seeded = group_by_seed(read_runs(folders))
    text = _page(seeded) if suffix in _PAGES else table_files.FORMATS[suffix](_summary(seeded))
    write_atomically(out, _encoded(text))


def print_table(folders: Sequence[epath.PathLike]) -> None:
    table = _summary(group_by_seed(read_runs(folders))).table()
    heading, *rows = table_files.texts(table)
    terminal.print_table(table.caption, heading, rows, labels=table.labels)


def _summary(seeded: Sequence[SeedGroup]) -> Summary:
    if not (summary := Summary(seeded)):
        names = ", ".join(group.name for group in seeded)
        raise UserError(f"There are no results of {names} for a table. Run `diffcanvas eval`.")
    return summary


def _page(seeded: Sequence[SeedGroup]) -> str:
    runs, sets = [run for group in seeded for run in group.runs], group_by_set(seeded)
    right, wrong = ({x: answers.listings(x, correct=ok) for x in sets} for ok in (True, False))
    traces = {each: list(answers.traces(each)) for each in sets}
    answers.fit((each for own in traces.values() for each in own), _MOST_FOR_TRACES)
    render = functools.partial(
        _templates().get_template("page.html.jinja").render,
        seeded=seeded,
        runs=runs,
        cards=[figures.card(each, model) for each in sets for model in each.models],
        comparison=comparison.compare(seeded, sets),
        sets=[(x, figures.tables(x), accuracy.charts(x) + compute.charts(x)) for x in sets],
        right=right,
        wrong=wrong,
        traces=traces,
        other_evaluators=figures.other_evaluators(seeded),
        training=curves.charts(seeded),
        attempts={run: answers.attempts(run) for run in runs if run.attempts},
        sweeps=[load_sweep.Section(run, run.sweep) for run in runs if run.sweep],
        vega=charts.library(),
    )
    room = max(_LIMIT - len(_encoded(render())), _LEAST_FOR_ANSWERS)
    draw = vars(_templates().get_template("answers.html.jinja").module)["answer"]
    # The wrong answers tell more, so the right ones get at most a quarter.
    room -= answers.fill((each for own in right.values() for each in own), draw, room // 4)
    answers.fill((each for own in wrong.values() for each in own), draw, room)
    return render()


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.join(os.path.dirname(__file__), "page")),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals |= {"terms_in": terms.found_in, "states": answers.STATES}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # A file's name may hold half a character.
