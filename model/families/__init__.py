"""One file for each kind of checkpoint: its config, tensor names and special tokens."""

import dataclasses

from ...common.errors import CheckpointError
from ...common.plugins import find_in
from .family import Family


def known() -> list[Family]:
    families = find_in(__name__, "FAMILY")
    return families + [
        dataclasses.replace(family, model_type=name, storage=storage)
        for family in families
        for name, storage in family.multimodal.items()
    ]


def of_type(model_type: object, source: str) -> Family:
    families = {family.model_type: family for family in known()}
    if not isinstance(model_type, str) or model_type not in families:
        raise CheckpointError(
            f"{source} has the model type {model_type!r}, which diffcanvas does not support. It "
            f"reads {', '.join(sorted(families, key=str.lower))}."
        )
    return families[model_type]
