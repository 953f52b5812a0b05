"""A model or a dataset on the Hugging Face Hub: `owner/name` or `owner/name@revision`."""

import os
import re
from typing import Any

from ..errors import UserError, causes, first_line

_GATED = "Accept its licence on the Hub, and run `hf auth login` or set HF_TOKEN."
# The keys are class names, because the Hub client's HTTP library differs between its versions.
_REMEDIES = {
    "ProxyError": "The proxy refused the connection. Check HTTPS_PROXY and NO_PROXY.",
    "GatedRepoError": f"It is gated. {_GATED}",
    "RevisionNotFoundError": "It has no such branch, tag or commit.",
    "RepositoryNotFoundError": "Check the name. A private one needs `hf auth login` or HF_TOKEN.",
    "OfflineModeIsEnabled": "It is not in the cache, and HF_HUB_OFFLINE is set.",
    "XetDownloadError": "Run the same command again. If it fails again, set HF_HUB_DISABLE_XET=1.",
    "ConnectError": "The Hub cannot be reached. Check the network, HTTPS_PROXY and HF_ENDPOINT.",
}
_OTHERWISE = "Check the connection and the free disk space, and run the same command again."


def is_hub_id(source: str) -> bool:
    """Whether `source` is a Hub id. If `owner` is a local folder, it counts as a path instead."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", source)) and not os.path.isdir(
        source.partition("/")[0]
    )


def at_revision(hub_id: str, revision: str | None) -> str:
    return f"{hub_id.partition('@')[0]}@{revision}" if revision else hub_id


def download(hub_id: str, patterns: list[str], kind: str = "model") -> str:
    """Downloads the matching files and returns their local folder, named after their commit."""
    import huggingface_hub
    import tqdm

    from ..phases import Phase

    name, _, revision = hub_id.partition("@")
    phase = Phase(f"downloading {name}", unit="bytes")

    class Hidden(tqdm.tqdm):
        """Stands in for the client's bars, and passes on its count of bytes."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self.counts_bytes = options.get("desc", "").startswith("Reconstructing")

        def update(self, n: Any = 1) -> None:
            if self.counts_bytes:
                phase.total = self.total
                phase.advance(n or 0)

    options: Any = {"repo_type": kind, "allow_patterns": patterns, "tqdm_class": Hidden}
    if kind == "model":
        options["ignore_patterns"] = "consolidated*"  # Mistral's second copy, in its own format.
    try:
        with phase:
            return huggingface_hub.snapshot_download(name, revision=revision or None, **options)
    except Exception as error:  # Its HTTP and Xet clients share no base class.
        by_class = {type(cause).__name__: cause for cause in causes(error)}
        known = next((kind for kind in _REMEDIES if kind in by_class), "")
        raise UserError(
            f"{hub_id} is not a folder here and could not be downloaded from the Hub: "
            f"{first_line(by_class.get(known, error))}\n{_REMEDIES.get(known, _OTHERWISE)}"
        ) from None
