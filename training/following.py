"""Scores a training job's checkpoints as they appear."""

import numpy as np
from jax.experimental import multihost_utils

from ..common.errors import UserError
from ..evaluation.session import Session
from ..workdir import watching
from ..workdir.folder import Workdir
from .logs.messages import say
from .recipe import Recipe
from .weights import states
from .weights.stored import Weights


def follow(recipe: Recipe, workdir: Workdir, session: Session, patience: float) -> None:
    """Scores each saved step that has no such result yet, and names those that were deleted."""
    weights, missed = Weights(recipe, workdir, workdir.run), []
    with recipe.tracker.job(workdir, "eval"):
        for step in watching.new_steps(workdir, recipe.num_train_steps, patience):
            if _everywhere(session.has_scored(workdir, step)):
                continue
            try:
                state = states.for_session(recipe.trainstep, weights, step, session)
            except (UserError, OSError):
                if not watching.was_deleted(workdir, step):
                    raise
                state = None
            if _everywhere(state is not None):
                session.run(state, step, workdir)
            else:
                missed.append(step)
                say(f"Skipped step {step}: its checkpoint was deleted before it could be scored.")
    if missed:
        say(
            f"Warning: steps {missed} have no result. To score every step, train with a larger "
            "--cfg.checkpointer.max_to_keep, or None."
        )


def _everywhere(holds: bool) -> bool:
    """All processes must take the same branch, since they sample together."""
    return bool(multihost_utils.process_allgather(np.array(holds)).all())
