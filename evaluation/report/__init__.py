"""`report.html`: one offline page about one run, or several side by side.

`runs` and `sets` read the folders. Each module in `sections/` turns them into one section's tables
and charts, which the templates in `page/` lay out.
"""

import functools
import os
from collections.abc import Sequence

import jinja2
from etils import epath

from ...common.storage.files import write_atomically
from ...workdir.folder import REPORT, Workdir
from . import charts, terms
from .runs import read_runs, split_step
from .sections import accuracy, answers, comparison, curves, figures, load_sweep
from .sets import group_by_set

_LIMIT = 9_000_000  # Bytes. Wrong answers get what the rest of the page leaves.
_LEAST_FOR_ANSWERS = 500_000


def default_place(folders: Sequence[str]) -> epath.Path:
    """A page about one whole folder goes into that folder, and any other into the current one."""
    whole = len(folders) == 1 and split_step(folders[0])[1] is None
    return epath.Path(folders[0] if whole else ".") / REPORT


def write(folders: Sequence[epath.PathLike | Workdir], out: epath.PathLike) -> None:
    runs = read_runs(folders)
    sets = group_by_set(runs)
    render = functools.partial(
        _templates().get_template("page.html.jinja").render,
        runs=runs,
        cards=[figures.card(each, group) for each in sets for group in each.groups],
        comparison=comparison.compare(runs, sets),
        sets=[(each, figures.tables(each), accuracy.charts(each)) for each in sets],
        other_evaluators=figures.other_evaluators(runs),
        training=curves.charts(runs),
        sweeps=[load_sweep.Section(run, run.sweep) for run in runs if run.sweep],
        vega=charts.library(),
    )
    listings = {
        evaluation: answers.Listing(evaluation)
        for each in sets
        for group in each.groups
        for evaluation in group.evaluations
    }
    room = max(_LIMIT - len(_encoded(render(listings=listings))), _LEAST_FOR_ANSWERS)
    draw = vars(_templates().get_template("answers.html.jinja").module)["answer"]
    answers.fill(listings.values(), draw, room)
    write_atomically(out, _encoded(render(listings=listings)))


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.join(os.path.dirname(__file__), "page")),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals["terms_in"] = terms.found_in
    environment.filters["trace_of"] = answers.trace_of
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _encoded(page: str) -> bytes:
    return page.encode(errors="backslashreplace")  # A file's name may hold half a character.
