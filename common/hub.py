"""Files of a model on the Hugging Face Hub."""

import os
import re

from .errors import UserError


def is_hub_id(source: str) -> bool:
    """An `owner/name` whose owner is not a folder here, where it would be a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not os.path.isdir(
        source.partition("/")[0]
    )


def download(hub_id: str, patterns: list[str]) -> str:
    """The local folder that holds the matching files."""
    import huggingface_hub

    try:
        return huggingface_hub.snapshot_download(hub_id, allow_patterns=patterns)
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{hub_id} is not a folder here and could not be downloaded from the Hub: {cause}\n"
            "For a gated model, accept its licence and run `hf auth login`."
        ) from None
