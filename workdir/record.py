"""`run.json`, from which every command builds a run once it has a checkpoint."""

import dataclasses
import importlib.metadata
from typing import Any

from ..common.trees import Json

FORMAT_VERSION = 3
NAME = "run.json"
_PACKAGES = ("diffcanvas", "jax", "flax", "kauldron", "grain", "gemma", "optax", "orbax-checkpoint")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A Kauldron config as plain data, with the references that JSON would lose.

    Attributes:
      config: the config in konfig's JSON form, with absolute paths.
      links: for a field, the fields that copy it or are a multiple of it. For example,
        `num_train_steps` is linked to the length of each schedule.
      derived: for a field, the fields that the config file computes from it in any other way.
        Only the file can compute them again.
    """

    config: Json
    links: dict[str, list[str]]
    derived: dict[str, list[str]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record(Settings):
    """A run's settings, and what the files and names in them stood for when the run began.

    Attributes:
      tokenizer: the name of a built-in tokenizer, or of the copy in the workdir.
      special_tokens: the argument for `Tokenizer.with_special`.
      prompt: the fields of the training data's `Prompt`.
      revision: the commit of a base checkpoint from the Hub.
      base_config: the fields of the base checkpoint's `GemmaConfig`, as text.
      fingerprints: of the `tokenizer`, the training `data` and a LoRA's `base` weights. A record
        from an earlier format may lack the last two.
      too_long: for each dataset, the number of records that `skip_long` left out.
      warm_start: the fields of the `Origin` that the first weights came from.
      changes: each change to a setting that steers training: its `step`, `field`, `old` and `new`.
      run_id: names the run in a tracker.
    """

    tokenizer: str
    special_tokens: dict[str, Any]
    prompt: dict[str, Any] | None
    revision: str | None
    base_config: dict[str, str]
    fingerprints: dict[str, str]
    too_long: dict[str, int]
    warm_start: dict[str, Any] | None
    changes: list[dict[str, Any]]
    run_id: str
    versions: dict[str, str] = dataclasses.field(
        default_factory=lambda: {name: importlib.metadata.version(name) for name in _PACKAGES}
    )

    @property
    def base_source(self) -> str | None:
        """The folder or Hub id of the pretrained checkpoint that the run began from."""
        return base_source(self.config)

    def for_report(self) -> Json:
        """Returns the fields that a report shows. A result outside its workdir has a copy."""
        names = ("config", "links", "versions", "too_long", "fingerprints", "warm_start", "changes")
        return {name: getattr(self, name) for name in names}


def base_source(config: Json) -> str | None:
    pretrained = (config.get("model") or {}).get("pretrained") or {}
    return pretrained.get("source", pretrained.get("0"))
