"""Google Cloud Storage: which client reads it, and what that client's errors mean."""

import contextlib
import os
import re
from collections.abc import Iterator

import fsspec
from etils import epath

from ..errors import UserError, causes, first_line

_CLIENTS = ("aiohttp.", "fsspec.", "gcsfs.", "google.api_core.", "google.auth.")
_DENIED = re.compile(r"Forbidden|PERMISSION_DENIED|UNAUTHENTICATED|, 40[13]$|^40[13] ")


class BucketError(UserError):
    """A bucket is missing, forbidden or unreachable. This does not mean its files are damaged."""


def choose_client() -> None:
    """Makes `epath` read `gs://` through gcsfs, unless the user has chosen otherwise.

    The alternative, TensorFlow's client, fetches 64 MiB at each open. This also turns off gcsfs's
    listing cache, which would hide the files that TensorStore or another job writes.
    """
    os.environ.setdefault("EPATH_USE_TF", "0")
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


def require(place: epath.PathLike) -> None:
    """Refuses a missing or forbidden bucket, in which every file would merely seem to be absent."""
    if not str(place).startswith("gs://"):
        return
    bucket, _, prefix = str(place).removeprefix("gs://").partition("/")
    with explaining(place):
        try:
            # List objects, since an account with object access may not read the bucket's metadata.
            fsspec.filesystem("gcs").call("GET", "b/{}/o", bucket, prefix=prefix, maxResults=1)
        except FileNotFoundError:
            raise BucketError(
                f"The bucket gs://{bucket} does not exist. Check its name, or make it with "
                f"`gcloud storage buckets create gs://{bucket}`."
            ) from None


@contextlib.contextmanager
def explaining(place: epath.PathLike = "the bucket") -> Iterator[None]:
    """Converts a storage client's error into a `BucketError`. Other errors pass through."""
    try:
        yield
    except Exception as error:
        cause = next(filter(_is_from_a_client, causes(error)), None)
        if cause is None or isinstance(error, UserError):
            raise
        denied = _DENIED.search(str(cause)) or type(cause).__module__.startswith("google.auth")
        remedy = (
            "The account needs the role Storage Object User there. Outside the cloud, sign in with "
            "`gcloud auth application-default login`."
            if denied
            else "Check the connection, and run the same command again."
        )
        raise BucketError(f"Cannot use {place}: {first_line(cause)}\n{remedy}") from None


def _is_from_a_client(error: BaseException) -> bool:
    """Checks messages too: gcsfs raises a bare `OSError` for 403, and TensorStore `ValueError`."""
    text = str(error)
    return (
        type(error).__module__.startswith(_CLIENTS)
        or (isinstance(error, OSError) and text.startswith("Forbidden: "))
        or ("gs://" in text and bool(re.match(r"PERMISSION_DENIED|UNAUTH|UNAVAIL|ABORTED", text)))
    )
