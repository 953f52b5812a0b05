"""The folder from which XManager builds a cloud job's image.

XManager uploads the whole folder that it is given, and reads no `.dockerignore`. So it gets a
clean copy of the clone, with the Dockerfile at the top, where Cloud Build looks for it.
"""

import contextlib
import pathlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence

from ..common.errors import UserError

ROOT = pathlib.Path(__file__).parents[1]
_NEEDED = ("pyproject.toml", "README.md", "LICENSE", "evaluation/report/page/*")
_LEFT_OUT = ("build", "runs", "tests")


@contextlib.contextmanager
def staged(chip: str, extras: Sequence[str]) -> Iterator[pathlib.Path]:
    """Yields a folder with the package, the user's own Python files beside it, and a Dockerfile.

    Args:
      chip: "cuda" or "tpu".
      extras: the package's other extras to install, such as a tracker's.
    """
    if not (dockerfile := ROOT / "docker" / f"{chip}.Dockerfile").exists():
        raise UserError("Building an image needs a clone of diffcanvas. Use one, or --image.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch) / "diffcanvas"  # XManager names the image after it.
        for path in (*_python_files(), *(path for each in _NEEDED for path in ROOT.glob(each))):
            (copy := folder / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        text = dockerfile.read_text().replace(f".[{chip}]", f".[{','.join([chip, *extras])}]")
        (folder / "Dockerfile").write_text(text)
        yield folder


def _python_files() -> Iterator[pathlib.Path]:
    """Passes over hidden folders, virtual environments and the results of runs."""
    for folder, inner, names in ROOT.walk():
        inner[:] = [
            name
            for name in inner
            if not name.startswith(".")
            and not (folder == ROOT and name in _LEFT_OUT)
            and not (folder / name / "pyvenv.cfg").exists()
        ]
        yield from (folder / name for name in names if name.endswith(".py"))
