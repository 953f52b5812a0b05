"""Light classes to use in place of those that import Kauldron's trainer, and with it TensorFlow.

That import takes seconds. Answering a prompt does not need it, and neither does refusing a flag.
`tests/inference/test_light_path.py` holds this table to the real classes.
"""

from typing import Any, NamedTuple

from ...common.trees import Json, callable_name, map_nodes


class StandIn(NamedTuple):
    qualname: str
    lacks: tuple[str, ...]  # The real class's other fields.


_OF_BATCHES = ("seed", "num_workers", "transforms", "augment", "bucket_prompts", "batch_by_length")
_OF_TRAINING = (
    *("aux", "checkify_error_categories", "checkpointer", "ema_decay", "evaluate_at_end"),
    *("exporter", "init_transform", "log_metrics_every", "log_summaries_every", "microbatches"),
    *("num_train_steps", "optimizer", "profiler", "raw_cfg", "rng_streams", "schedules", "setup"),
    *("stop_after_steps", "tracker", "train_losses", "train_metrics", "train_summaries"),
    *("threshold_search", "trainstep", "validate_every", "validation_examples", "writer", "xm_job"),
    "reinforcement",
)
STAND_INS = {
    "Trainer": StandIn("diffcanvas.inference.parts:Parts", _OF_TRAINING),
    "CanvasDataset": StandIn("diffcanvas.data.batching.tokenized:TokenizedDataset", _OF_BATCHES),
    "PackedDataset": StandIn(
        "diffcanvas.data.batching.tokenized:TokenizedDataset", (*_OF_BATCHES, "sequence_len")
    ),
    "make_sudoku_ds": StandIn("diffcanvas.data.sudoku.dataset:without_batches", _OF_BATCHES),
    "Evaluator": StandIn(
        "diffcanvas.evaluation.predictor:Predictor", ("run", "writer", "discard_opt")
    ),
}
_SHARDING = "kauldron.kd:sharding.", "kauldron.utils.sharding_utils:sharding."  # The same objects.


def of(node: Any) -> StandIn | None:
    """A user's own class has none. It is imported, with all that it needs."""
    is_ours = str(node.get("__qualname__")).replace(":", ".").startswith("diffcanvas.")
    return STAND_INS.get(callable_name(dict(node))) if is_ours else None


def replace(config: Json) -> Json:
    """Returns a config that names the stand-ins, without the fields that they lack."""

    def same_object(node: Json) -> Json:
        names = node.keys() & {"__qualname__", "__const__"}
        return node | {key: node[key].replace(*_SHARDING) for key in names}

    return map_nodes(same_object, _with_stand_ins(config, is_top=True))


def _with_stand_ins(node: Any, *, is_top: bool = False) -> Any:
    """The arguments of a user's own class or function stay the real objects that it expects."""
    if not isinstance(node, dict):
        return node
    if found := of(node):
        node = {key: x for key, x in node.items() if key not in found.lacks}
        node["__qualname__"] = found.qualname
        if "__id__" in node:  # konfig builds one object for all nodes that have the same id.
            node["__id__"] = f"light {node['__id__']}"
    elif "__qualname__" in node and not is_top:
        return node
    return {key: _with_stand_ins(x) for key, x in node.items()}
