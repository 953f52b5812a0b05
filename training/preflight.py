"""The checks that can refuse a job before it writes anything."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath
from kauldron import kd

from ..common.errors import UserError
from ..common.trees import Json
from ..data.batching.canvases import Batch
from ..evaluation.evaluator import Evaluator
from ..evaluation.mistakes import explaining_keys
from ..evaluation.session import AnyEvaluator
from ..model.objectives.policy_gradient import REPLAY
from ..model.planning.programs import Plan
from ..workdir.folder import Workdir
from ..workdir.record import Record
from . import warm_start
from .cfg import changes, recorded, references
from .cfg.changes import Change
from .module import FROZEN
from .recipe import Recipe
from .rl.batches import Batches
from .step.train_step import Outputs

_WIDE = 1024  # Tokens in a packed row, or in all of a replay's answers.
_STATE = {
    "params": "the weights of another model",
    "opt_state": "the state of another optimizer",
    "collections": "the episodes of another batch size or prompt length",
}


def check_resumable(recipe: Recipe, config: Json, workdir: Workdir, step: int) -> list[Change]:
    """Refuses a job that would not continue the run. Returns the changes that steer it."""
    warm_start.check_resumable(recipe.warm_start, run := recorded.require_run(workdir), workdir)
    found = changes.compare(workdir, run, config, recipe.model, recipe.train_ds)
    if defining := [*found.defining, *_changed_data(recipe, run)]:
        raise changes.refusal(workdir, defining, offer_resume=True)
    listed = "\n".join(map(str, found.steering))
    if step >= recipe.num_train_steps:
        if found.steering:
            raise UserError(
                f"{workdir} is already trained to step {step}, so these would have no effect:\n"
                f"{listed}\nRaise --cfg.num_train_steps, or choose a new --cfg.workdir."
            )
        return []
    recipe.check_fit()  # The shapes of the state follow only from parts that fit.
    if parts := workdir.checkpoints.mismatched(step, recipe.trainstep.saved_shapes):
        held = " and ".join(text for part, text in _STATE.items() if part in parts)
        raise changes.refusal(workdir, [*found.steering, f"  Step {step} holds {held}."])
    for name, schedule in recipe.schedules.items():
        rates = [float(schedule(at)) for at in (1, step, recipe.num_train_steps - 1)]
        if "rate" in name and rates[0] and rates[1:] == [0, 0]:
            raise UserError(
                f"cfg.schedules.{name} is 0 from step {step} on, so more steps would change "
                "nothing. Override its length too."
            )
    return found.steering


def check_warm_start(recipe: Recipe, config: Json, origin: warm_start.Origin) -> Record:
    """Refuses weights that belong to another network. Returns the record of their run."""
    other = Workdir(origin.workdir)
    run = recorded.require_run(other)
    if found := changes.compare(other, run, config, recipe.model, recipe.train_ds).of_network():
        listed = "\n".join(map(str, found))
        raise UserError(
            f"warm_start names a run of another model or tokenizer:\n{listed}\nGive this job the "
            f"config and the model's overrides that {other} had."
        )
    return run


def check_new_home(recipe: Recipe, workdir: Workdir) -> None:
    """A first job clears the workdir's tokenizer files, so it must not need them."""
    for source in (recipe.train_ds.tokenizer, getattr(recipe.model.pretrained, "source", None)):
        path = epath.Path(references.absolute(source)) if isinstance(source, str) else None
        if path and path.exists() and workdir.path == (path if path.is_dir() else path.parent):
            raise UserError(
                f"A run would overwrite the tokenizer at {source}. Choose another --cfg.workdir."
            )


def _changed_data(recipe: Recipe, run: Record) -> list[Change]:
    """If the record has no fingerprint, the data is compared with what lies at the run's place."""
    source, trained = recipe.train_ds.source, run.config["train_ds"]
    if not (expected := run.fingerprints.get("data")):
        with contextlib.suppress(UserError):
            expected = recorded.resolve(references.from_json(trained)).source.fingerprint
    if expected in (None, source.fingerprint):
        return []
    old = f"#{expected:.8} at {trained.get('bagz_path') or 'its generated default'}"
    return [Change("the training data", old, f"#{source.fingerprint:.8} at {source.name}")]


def check_ranking(recipe: Recipe, workdir: Workdir, evaluators: Sequence[AnyEvaluator]) -> None:
    """Refuses a misspelt `best_metric_path`, which would otherwise show only at the first save."""
    ranking = recipe.checkpointer.ranking(workdir)
    if not ranking.path:
        return
    sources = {"train": recipe.trainstep.aux}
    sources |= {each.name: each for each in evaluators}
    if ranking.evaluator not in sources:
        raise UserError(
            f"best_metric_path must be EVALUATOR.METRIC, and {ranking.evaluator!r} is no "
            f"evaluator. There are: {', '.join(sources)}."
        )
    source = sources[ranking.evaluator]
    if isinstance(source, Evaluator):
        names = sorted(n for n in source.metric_names() if not n.endswith(("_low", "_high")))
        known = ranking.is_among(f"{source.name}.{name}" for name in names)
    elif hasattr(source, "losses"):  # A metric of Kauldron's may give figures below its own name.
        names = ["loss", *source.losses, *source.metrics]
        known = ranking.metric[:1] in [(name,) for name in ("total", *names)]
    else:  # Only running it would tell.
        return
    if not known:
        raise UserError(f"best_metric_path: {ranking.evaluator} has only {', '.join(names)}.")
    unlogged = recipe.checkpointer.save_interval_steps % recipe.log_metrics_every
    if ranking.evaluator == "train" and unlogged:
        raise UserError("To rank by a training figure, save at multiples of log_metrics_every.")


def compile_first_step(recipe: Recipe, step: int, rl: Batches | None) -> None:
    """Makes the first batch and compiles its step, which the loop then finds ready."""
    state = recipe.trainstep.state_shapes
    if recipe.model.pretrained:
        recipe.model.pretrained.check(state.collections.get(FROZEN, state.params))
    if rl:  # Its first batch comes from the weights, which are not loaded yet.
        _check_memory_of_replay(recipe, rl)
    else:
        _compile(recipe, recipe.train_ds.training_batch(step))
        _check_memory(recipe)
    for evaluator in recipe.evals.values():
        if isinstance(evaluator, kd.evals.Evaluator):
            first = next(iter(evaluator.ds_iter))
            with explaining_keys():
                jax.eval_shape(evaluator.step, step_nr=0, state=state, batch=first)


def _compile(recipe: Recipe, batch: Batch) -> Plan:
    placed = kd.sharding.device_put(batch, recipe.sharding.batch)
    return recipe.trainstep.executor(placed, Outputs(checks=recipe.checkify_error_categories)).plan


def _check_memory(recipe: Recipe) -> None:
    """Compiles the widest batch now, since it might otherwise end the job hours from now."""
    ds = recipe.train_ds
    widest = ds.batcher.collator.shapes[-1:] if ds.batch_by_length else ()
    if not widest or widest[0].packed <= _WIDE:
        return
    _check_fits(
        recipe,
        ds.widest_batch(),
        "records",
        "leave those records out with a lower --cfg.aux.num_canvases or --cfg.aux.prompt_len, and "
        "--cfg.train_ds.skip_long=True",
    )


def _check_memory_of_replay(recipe: Recipe, rl: Batches) -> None:
    batch: Any = rl.widest()
    if batch[REPLAY].text.size > _WIDE:
        _check_fits(recipe, batch, "attempts", "set --cfg.reinforcement.max_tokens")


def _check_fits(recipe: Recipe, batch: Batch, longest: str, remedy: str) -> None:
    needed = _compile(recipe, batch).total_bytes
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    memory = memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise UserError(
            f"A batch of the longest {longest} needs {needed / 2**30:.1f} GiB, and the device has "
            f"{memory / 2**30:.1f}. Take each batch in parts with --cfg.microbatches="
            f"{max(1, recipe.train_ds.batch_size // jax.device_count())}, or {remedy}."
        )
