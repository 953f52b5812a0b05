"""The trainer that configs name. `python -m kauldron.main` calls its two methods."""

import copy
import functools
from typing import Any

from ..common import compilation_cache
from ..common.limits import PATIENCE_SECONDS
from ..evaluation.session import Session
from ..workdir import watching
from ..workdir.folder import Workdir
from . import following, job
from .cfg import building, changes, recorded, references
from .recipe import Recipe


class Trainer(Recipe):
    """Kauldron's trainer for a diffusion model. `Recipe` describes its fields."""

    def train(self) -> Any:
        """Trains or resumes, and evaluates. See `job.run`."""
        compilation_cache.turn_on()
        cfg = copy.deepcopy(self.raw_cfg)
        recipe = building.complete(cfg, Workdir(self.workdir), self)
        return job.run(recipe, references.to_settings(cfg))

    def continuous_eval(self, names: str | list[str]) -> dict[str, Any]:
        """Does what `eval --follow` does. Kauldron's version waits for ever after a killed run."""
        compilation_cache.turn_on()
        watching.wait_for_first_step(workdir := Workdir(self.workdir), PATIENCE_SECONDS)
        recorded.require_run(workdir)
        recipe = building.complete(cfg := copy.deepcopy(self.raw_cfg), workdir, self)
        changes.check_usable(workdir, references.to_json(cfg), recipe.model, recipe.train_ds)
        recipe.check_fit()
        evaluators = recipe.evaluators([names] if isinstance(names, str) else names)
        trained = functools.partial(building.trained_prompts, workdir)
        session = Session(evaluators, workdir.run_id, trained_prompts=trained)
        following.follow(recipe, workdir, session, PATIENCE_SECONDS)
        return {}
