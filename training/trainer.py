"""The trainer that configs name. `python -m kauldron.main` calls its two methods."""

from typing import Any

from ..common.limits import PATIENCE_SECONDS
from ..evaluation.session import Session
from ..workdir import watching
from ..workdir.folder import Workdir
from . import following, job, preflight
from .cfg import building, references
from .recipe import Recipe


class Trainer(Recipe):
    """Kauldron's trainer for a diffusion model. `Recipe` describes its fields."""

    def train(self) -> Any:
        """Trains or resumes, and evaluates. See `job.run`."""
        return job.run(self, references.to_settings(self.raw_cfg))

    def continuous_eval(self, names: str | list[str]) -> dict[str, Any]:
        """Does what `eval --follow` does. Kauldron's version waits for ever after a killed run."""
        watching.wait_for_first_step(workdir := Workdir(self.workdir), PATIENCE_SECONDS)
        building.require_run(workdir)
        preflight.check_usable(self, references.to_json(self.raw_cfg), workdir)
        evaluators = self.evaluators([names] if isinstance(names, str) else names)
        following.follow(self, workdir, Session(evaluators, workdir.run_id), PATIENCE_SECONDS)
        return {}
