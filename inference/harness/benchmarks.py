"""Runs some of the harness's tasks on a run, and stores the outcome as one of its results."""

import contextlib
import dataclasses
import difflib
import json
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import lm_eval
from etils import epath
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable

from ...common.errors import UserError, first_line
from ...common.phases import Phase
from ...common.storage.files import folder_if_used, is_remote, write_atomically
from ...common.trees import Json, describe, short_hash
from ...evaluation import provenance, throughput
from ...evaluation.publishing import Outcome, publish
from ...model.likelihood import DRAWS
from ...model.likelihood.spans import BOUND
from ...workdir import results
from ...workdir.folder import Workdir
from ..asking.answerer import Answerer
from ..run import Run
from .backend import Backend


@dataclasses.dataclass(frozen=True, kw_only=True)
class Benchmarks:
    """The fields are the flags of `diffcanvas lm-eval`, and mostly the harness's own.

    Attributes:
      gen_kwargs: replace those of every task that generates.
    """

    tasks: Sequence[str]
    include_path: str | None = None
    limit: int | None = None
    num_fewshot: int | None = None
    apply_chat_template: bool = False
    system_instruction: str | None = None
    confirm_run_unsafe_code: bool = False
    gen_kwargs: Json = dataclasses.field(default_factory=dict)
    likelihood: str | None = None
    draws: int = DRAWS

    def run(self, run: Run, answerer: Answerer, out: Workdir | None) -> Backend:
        """Writes the result into `out`, or else into the run's workdir."""
        _check_home(out or run.source.workdir)
        if self.likelihood:
            answerer.likelihoods.kind(self.likelihood, self.draws)
        step, (found, backend) = run.step, self.evaluate(answerer)
        samples, evaluator = found.pop("samples"), answerer.evaluator
        outcomes = [self._outcome(name, found, backend, answerer) for name in found["results"]]
        settings = {each.name: each.settings for each in outcomes}
        found["config"] |= {"model": "diffcanvas", "model_args": repr(run)}
        found["diffcanvas"] = {x.name: x.settings | _own_figures(x.name, backend) for x in outcomes}

        asked = [[x["doc_hash"], x["arguments"]] for each in samples.values() for x in each]
        model = [run.identity, run.ema, evaluator.seed, provenance.hardware()]
        key = short_hash([model, settings, _as_json(found["configs"], describe), _as_json(asked)])
        workdir = run.source.workdir
        folder = out.path if out else workdir.result_folder(step, f"{results.HARNESS}-{key}")
        if out:
            out.make_room(step, key)
        _write(folder, found, samples)
        details = {
            "step": step,
            "dataset": results.HARNESS,
            "ema": run.ema,
            "key": key,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(run.weights)),
            "run": workdir.run.for_report() if out and workdir.run else None,
        }
        publish(outcomes, details, folder, out or workdir)
        print(f"The harness's own results: {folder / results.HARNESS_RESULTS}")
        return backend

    def evaluate(self, answerer: Answerer) -> tuple[Json, Backend]:
        """Returns what the harness's `simple_evaluate` does, and the model that it asked."""
        if self.include_path and not os.path.isdir(self.include_path):
            raise UserError(f"--include_path={self.include_path} is no folder.")
        with Phase("listing the harness's tasks"):
            manager = _Tasks(include_path=self.include_path)
        manager.allows_unsafe_code = self.confirm_run_unsafe_code
        backend = Backend(
            answerer,
            kind=self.likelihood,
            draws=self.draws,
            in_chat=self.apply_chat_template,
            upcoming=manager.requests,
        )
        shared = ("limit", "num_fewshot", "apply_chat_template", "system_instruction")
        found = lm_eval.simple_evaluate(
            model=backend,
            tasks=list(dict.fromkeys(x for name in self.tasks for x in manager.named(name))),
            task_manager=manager,
            gen_kwargs=self.gen_kwargs,
            torch_random_seed=None,  # Any other value would import PyTorch.
            confirm_run_unsafe_code=self.confirm_run_unsafe_code,
            **{name: getattr(self, name) for name in shared},
        )
        return found, backend

    def _outcome(self, task: str, found: Json, backend: Backend, answerer: Answerer) -> Outcome:
        """A task that is a group has only the harness's figures."""
        metrics = {
            name.removesuffix(",none"): value if type(value) is int else float(value)
            for name, value in found["results"][task].items()
            if isinstance(value, int | float) and "," in name
        }
        if task in found["n-samples"]:
            metrics["count"] = found["n-samples"][task]["effective"]
        evaluator = answerer.evaluator
        settings = {
            "shots": found["n-shot"].get(task),
            "chat_template": self.apply_chat_template,
            "dtype": evaluator.quantize or answerer.decoder.backbone.dtype,
        }
        if backend.scored.get(task) or (backend.scored and task not in found["n-samples"]):
            settings["likelihood"] = kind = answerer.likelihoods.kind(self.likelihood, self.draws)
            settings["draws"] = self.draws if kind == BOUND else None
        if backend.completed.get(task):
            settings["sampler"] = describe(evaluator.sampler)
            settings["approximate_cache"] = evaluator.approximate_cache or None
        if "sampler" in settings or settings.get("draws"):
            settings["canvas_size"] = evaluator.ds.canvas_size
        settings = {name: str(value) for name, value in settings.items() if value is not None}
        return Outcome(name=task, metrics=metrics | _own_figures(task, backend), settings=settings)


class _Tasks(TaskManager):
    """Remembers the tasks that it loads, so that all their requests can be admitted together."""

    _loaded: Sequence[Any] = ()
    allows_unsafe_code = False

    def named(self, name: str) -> list[str]:
        """Returns the tasks that a name or pattern stands for. A YAML file stands for itself."""
        if found := [name] if os.path.isfile(name) else self.match_tasks([name]):
            return found
        close = difflib.get_close_matches(name, self.all_tasks)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise UserError(f"The harness has no task {name!r}.{hint} --include_path adds your own.")

    def load(self, task_list: Any) -> Any:
        with _explaining(f"load {', '.join(task_list)}"), Phase("loading the tasks"):
            loaded = super().load(task_list)
        self._loaded = list(loaded["tasks"].values())
        for name, task in loaded["tasks"].items():
            guarded = _explaining(f"make the requests of {name}")
            task.build_all_requests = guarded(task.build_all_requests)
        unsafe = [name for name, x in loaded["tasks"].items() if getattr(x, "UNSAFE_CODE", False)]
        if unsafe and not self.allows_unsafe_code:
            raise UserError(
                f"{unsafe[0]} runs the code that the model writes. To allow that, pass "
                "--confirm_run_unsafe_code."
            )
        return loaded

    def requests(self) -> Iterator[Instance]:
        return (request for task in self._loaded for request in task.instances)


@contextlib.contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A task's data and code are not ours, and may raise anything.
        raise UserError(
            f"The harness cannot {action}: {first_line(error)}\nCheck the task's data and fields, "
            "and that it has enough rows for --num_fewshot. docs/likelihood.md has an example."
        ) from None


def _check_home(home: Workdir) -> None:
    """Finds out now, and not after the benchmarks, whether their result can be written."""
    if (path := home.path / results.HARNESS_RESULTS).exists():
        held = results.find(home.path)
        if not held or path not in held.files():
            raise UserError(f"{path} is another program's. Choose another --out.")
    with folder_if_used(home.path):
        if not (is_remote(home.path) or os.access(home.path, os.W_OK)):
            raise UserError(f"Cannot write to {home}. Choose another folder with --out.")


def _own_figures(task: str, backend: Backend) -> dict[str, float]:
    figures: dict[str, float] = {}
    if (scored := backend.scored.get(task)) and scored[0].kind == BOUND:
        squares = (each.standard_error**2 for each in scored)
        figures["bound_stderr"] = math.sqrt(statistics.fmean(squares))  # Of a typical request.
    if done := backend.completed.get(task):
        figures["tokens_per_forward"] = throughput.tokens_per_forward(done)
        figures["unfinished"] = sum(not each.stopped for each in done)
    return figures


def _as_json(value: Any, default: Any = handle_non_serializable, **options: Any) -> str:
    return json.dumps(value, default=default, **options)


def _write(folder: epath.Path, found: Json, samples: dict[str, list[Json]]) -> None:
    for task, rows in samples.items():
        lines = "".join(_as_json(row) + "\n" for row in rows)
        write_atomically(folder / f"samples_{task.replace('/', '_')}.jsonl", lines)
    write_atomically(folder / results.HARNESS_RESULTS, _as_json(found, indent=2))
