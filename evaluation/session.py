"""Running several evaluators on one step's weights: admit everything, sample, write, report."""

import dataclasses
import hashlib
import re
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax
from etils import epath

from ..data.task import Examples
from ..data.tokenizing.admission import Admitted
from ..model.backbone import Params
from . import report, terminal
from .results import Result, hardware

if TYPE_CHECKING:
    from .evaluator import Evaluator


@dataclasses.dataclass(frozen=True)
class Request:
    evaluator: "Evaluator"
    admitted: Admitted
    file: str | None  # Where the examples came from, if not from the config's dataset.


def admit(
    evaluators: Iterable["Evaluator"], examples: Examples | None = None, file: str | None = None
) -> list[Request]:
    """Tokenizes each dataset once, however many evaluators share it. It needs no weights."""
    requests: list[Request] = []
    for evaluator in evaluators:
        evaluator.decoder()
        shared = next((r.admitted for r in requests if r.evaluator.ds is evaluator.ds), None)
        requests.append(Request(evaluator, shared or evaluator.ds.request(examples), file))
    return requests


def evaluate(
    requests: list[Request], params: Params, step: int, workdir: epath.Path, out: str | None = None
) -> Result:
    first, lead = requests[0], jax.process_index() == 0
    dataset = re.sub(r"[^\w.-]", "_", epath.Path(first.file).name) if first.file else None
    metrics, rows, trace = {}, [], {}
    for request in requests:
        evaluator = request.evaluator
        engine = evaluator.engine(params, request.admitted)
        scores = evaluator.score(engine, request.admitted)
        metrics[evaluator.name] = scores.metrics
        if lead:
            evaluator.log(step, scores, dataset)
        if request is first:
            rows = scores.rows
            # A solved example that took more steps than most shows the most.
            ranked = sorted(range(len(rows)), key=lambda i: (rows[i]["correct"], rows[i]["steps"]))
            shown = ranked[len(ranked) * 9 // 10]
            trace = {
                "row": shown,
                "steps": evaluator.trace(engine, request.admitted.prompts[shown]),
            }

    details = {
        "step": step,
        "dataset": dataset or "eval",
        "time": time.time(),
        "hardware": hardware(),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(params)),
        "samplers": {r.evaluator.name: repr(r.evaluator.sampler) for r in requests},
        "trace": trace,
    }
    result = Result(metrics, rows, details)
    if lead:
        name = f"{details['dataset']}-{_digest(requests)}"
        folder = epath.Path(out) if out else workdir / "eval" / f"step_{step}" / name
        result.write(folder)
        home = folder if out else workdir
        report.write([home], home / report.NAME)
        terminal.print_result(result)
        print(f"Metrics and predictions: {folder}\nReport: {home / report.NAME}")
        print(f"Checkpoints and TensorBoard events: {workdir}")
    return result


def _digest(requests: list[Request]) -> str:
    """Covers the model, the examples and the settings, so that no result overwrites another."""
    digest = hashlib.sha256()
    for request in requests:
        e, examples = request.evaluator, request.admitted.examples
        settings = (e.name, e.sampler, e.scorer, e.seed, e.answer_tokens_only, e.ds.batch_size)
        digest.update(re.sub(r" at 0x\w+", "", repr(settings)).encode())
        digest.update(repr([e.base_cfg.model.identity(), examples.answers]).encode())
        digest.update(b"".join(prompt.tobytes() for prompt in request.admitted.prompts))
    return digest.hexdigest()[:8]
