"""The overrides that something which only uses a trained run would ignore."""

from collections.abc import Iterator, Mapping, Sequence

from etils import epath

from ..common.trees import is_under
from . import configuration

_FROM_THE_RECORD = (*configuration.TRAINED_WITH, "tokenizer", "special_tokens")


def complaints(
    config: str | None,
    overrides: Mapping[str, str],
    workdir: epath.Path,
    used: Sequence[str] = (),
    unused: Sequence[str] = (),
) -> Iterator[str]:
    """One for each override that reaches no field under `used`, or only those under `unused`.

    It is no error, so that a script can give every command the flags that it trained with.
    """
    run = configuration.read_record(workdir, overrides)
    used = [*used, "workdir", "sharding", "mesh"]
    used += [] if run else ["model", "train_ds", "init_transform", "warm_start"]
    unused = [*unused, *(f"eval_ds.{field}" for field in _FROM_THE_RECORD if run)]
    for field, reached in configuration.effects(config, overrides, run).items():
        if not any(is_under(n, used) and not is_under(n, unused) for n in reached):
            yield (
                f"cfg.{field} has no effect here. This command does not use it, or uses what is "
                f"recorded in {workdir}."
            )
