"""Migrations of `run.json`. Each takes its fields, and returns those of the next version."""

from collections.abc import Callable

from ...common.trees import Json, by_name, callable_name, map_nodes

_RENAMED = {"coached": "teacher_forcing", "spoiled": "near_miss_rate"}
_REMOVED = {
    "Rollout": ("guess_rate", "eased", "max_reveal"),
    "Search": ("trust", "inherit", "keep_best"),
    "Evaluator": ("optional",),
}
_PART_NAMES = {"clip_by_global_norm": "clip", "masked": "relative_scale", "chain": "update"}


def record_from_1(fields: Json, read_beside: Callable[[str], Json]) -> Json:
    """Version 1 always added a BOS, masked with token 4, and sampled with seed 0."""
    special: Json = {}
    if fields["tokenizer"] == "tokenizer.model":
        special = {"pad": 0, "eos": 1, "bos": 2, "mask": 4}
    elif fields["tokenizer"] == "tokenizer.json":
        names = read_beside("tokenizer_config.json")
        special = {"pad": 0, "eos": names["eos_token"], "bos": names["bos_token"], "mask": 4}

    def with_seed(node: Json) -> Json:
        samples = callable_name(node) == "Evaluator" and "sampler" in node
        return {"seed": 0} | node if samples and fields["config"].get("seed") else node

    return fields | {"special_tokens": special, "config": map_nodes(with_seed, fields["config"])}


def record_from_2(fields: Json) -> Json:
    """Version 2 left some settings to the trainer, and kept only the references to `aux`."""
    identity, config = fields["identity"], fields["config"]
    if identity.get("model.backbone.recurrence.carry") == "False":  # The objective trained none.
        used = {"carry": False, "doubt": identity["model.backbone.recurrence.doubt"] == "True"}
        config = map_nodes(lambda x: x | used if callable_name(x) == "Recurrence" else x, config)

    template = config["train_ds"].get("prompt_template")
    prefix = "model.backbone.config."
    from_base = callable_name(config["model"]["backbone"].get("config")) == "pretrained_config"
    base_config = {
        name.removeprefix(prefix): value
        for name, value in identity.items()
        if from_base and name.startswith(prefix)
    }
    if "autoregressive" in base_config:
        base_config["shifted"] = base_config.pop("autoregressive")
    fingerprints = {"tokenizer": identity["tokenizer"], "base": fields.get("base_fingerprint")}
    return settings_from_2(config, fields["links"]) | {
        "tokenizer": fields["tokenizer"],
        "special_tokens": fields["special_tokens"],
        "prompt": fields.get("prompt", {"template": template} if template else None),
        "revision": fields.get("revision"),
        "base_config": base_config,
        "fingerprints": {name: value for name, value in fingerprints.items() if value},
        "too_long": fields.get("too_long", {}),
        "warm_start": fields.get("warm_start"),
        "changes": [],
        "run_id": fields.get("run_id", ""),
        "versions": fields["versions"],
    }


def settings_from_2(config: Json, aux_links: dict[str, list[str]]) -> Json:
    """Returns the fields of `Settings`."""
    config = map_nodes(_renamed, config)
    config.pop("edition", None)
    config["train_losses"] = _losses(config["model"]["objective"], config.get("train_losses") or {})
    config["optimizer"], moved = _with_named_parts(config["optimizer"])
    aux, flat = config.get("aux", {}), by_name(config)
    followers = {
        name: [_moved(field, moved) for field in fields if field != f"aux.{name}"]
        for name, fields in aux_links.items()
    }
    if "learning_rate" in aux and not followers.get("learning_rate"):  # Some were multiples of it.
        followers["learning_rate"] = [
            name for name in flat if name.endswith(".0") and _is_our_schedule(flat, name)
        ]
    if aux.get("learning_rate") == 0 and followers["learning_rate"]:  # It meant "the default".
        aux["learning_rate"] = flat[followers["learning_rate"][0]]

    links: dict[str, list[str]] = {}
    derived: dict[str, list[str]] = {}
    for name, value in aux.items():
        fields = followers.get(name, ["other fields"])
        linked = name == "learning_rate" or all(flat.get(field) == value for field in fields)
        (links if linked else derived)[f"aux.{name}"] = fields
    data = flat.get("train_ds.bagz_path")
    readers = [name for name in flat if name.endswith("ds.bagz_path") and flat[name] == data]
    links["train_ds.bagz_path"] = [name for name in readers if name == "eval_ds.bagz_path"]
    if data and links.get("aux.data") == []:  # An override of the dataset's own field had cut it.
        aux["data"], links["aux.data"] = data, readers
    links["num_train_steps"] = [
        name
        for name, value in flat.items()
        if type(value) is int and value == config["num_train_steps"] and _is_length(flat, name)
    ]
    for name, schedule in config.get("schedules", {}).items():
        links[f"schedules.{name}"] = _copies(config["optimizer"], schedule, "optimizer")
    return {"config": config, "links": links, "derived": derived}


def _renamed(node: Json) -> Json:
    kind = callable_name(node) if node.get("__qualname__", "").startswith("diffcanvas.") else ""
    node = {name: value for name, value in node.items() if name not in _REMOVED.get(kind, ())}
    match kind:
        case "Rollout":
            return {_RENAMED.get(name, name): value for name, value in node.items()}
        case "GemmaConfig":  # A 0 meant "not set".
            sizes = ("num_kv_heads", "num_global_kv_heads", "global_key_size")
            if node.pop("autoregressive", False):  # One flag stood for these.
                node |= {"shifted": True, "adds_mask": True, "denoiser_weights": False}
            return node | {name: None for name in sizes if node.get(name) == 0}
    if node.get("__qualname__", "").endswith(":Trainer") and node.get("evals"):
        # The trainer left out an optional search when the model had no masks.
        noise = callable_name(node["model"]["objective"].get("noise"))
        default = "UniformNoise" if callable_name(node["model"]["objective"]) == "Denoising" else ""
        if (noise or default) == "UniformNoise":
            evals = node["evals"].items()
            node["evals"] = {n: e for n, e in evals if callable_name(e.get("sampler")) != "Search"}
    return node


def _losses(objective: Json, given: Json) -> Json:
    """The trainer replaced a standard set of losses by the objective's own."""

    def plain(*names: str) -> Json:
        value = {"__qualname__": "kauldron.kd:losses.Value"}
        return {name: value | {"values": f"preds.{name}"} for name in names}

    own: tuple[str, ...] = ()  # For a user's objective. No losses means all of the objective's.
    if (kind := callable_name(objective)) in ("Denoising", "BlockDiffusion"):
        own = ("canvas", "encoder")
    elif kind == "Rollout":
        reads = objective.get("encoder_weight") is not None
        own = ("canvas", "doubt", "encoder") if reads else ("canvas", "doubt")
    standard = [(), ("canvas", "encoder"), ("canvas", "doubt"), ("canvas", "encoder", "doubt")]
    if any(given == plain(*names) for names in standard):
        return plain(*own)
    idle = kind != "Rollout" and given.get("doubt") == plain("doubt")["doubt"]
    return {name: loss for name, loss in given.items() if not (idle and name == "doubt")}


def _with_named_parts(optimizer: Json) -> tuple[Json, dict[str, str]]:
    """Returns the optimizer, which keeps the layout of its state, and where its parts moved."""
    parts = {key: part for key, part in optimizer.items() if key.isdigit()}
    names = [_PART_NAMES.get(kind, kind) for kind in map(callable_name, parts.values())]
    if optimizer.get("__qualname__") != "optax:chain" or len(set(names) - {""}) < len(parts):
        return optimizer, {}
    named = dict(zip(names, parts.values(), strict=True))
    moved = {f"optimizer.{key}.": f"optimizer.{n}." for key, n in zip(parts, names, strict=True)}
    return {"__qualname__": "diffcanvas.training:chain"} | named, moved


def _moved(field: str, moved: dict[str, str]) -> str:
    old = next((prefix for prefix in moved if field.startswith(prefix)), None)
    return moved[old] + field.removeprefix(old) if old else field


def _is_our_schedule(flat: Json, argument: str) -> bool:
    qualname = flat.get(f"{argument.rpartition('.')[0]}.__qualname__")
    return qualname in ("diffcanvas.training:trapezoid", "diffcanvas.training:cosine")


def _is_length(flat: Json, argument: str) -> bool:
    """Whether a field may be the length of a schedule."""
    parent, _, key = argument.rpartition(".")
    if _is_our_schedule(flat, argument):
        return key in ("1", "steps")
    function = flat.get(f"{parent}.__qualname__", "")
    return (parent.startswith("schedules.") or "schedule" in function) and "warm" not in key


def _copies(node: object, original: Json, path: str) -> list[str]:
    if node == original:
        return [path]
    children = node.items() if isinstance(node, dict) else ()
    return [found for key, child in children for found in _copies(child, original, f"{path}.{key}")]
