"""Renders chat templates in a child process, because they are untrusted code.

Jinja's sandbox keeps a template away from Python, but not from looping for ever or filling the
memory. The child is this file, run as a script. The operating system limits its time and memory.
"""

import atexit
import contextlib
import datetime
import functools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox

_SECONDS = 2  # Of CPU time, for one rendering.
_MEMORY_BYTES = 2**29
_OWN_CHARS = 2**20  # How much a rendering may add to its input.
_TOO_LARGE = "it builds a huge text"
_one_at_a_time = threading.Lock()


def render(source: str, date: str, variables: dict[str, Any]) -> str:
    """Renders as `transformers` does, with `date` as the time of day. Raises `TemplateError`."""
    with _one_at_a_time:
        child, line = _child(os.getpid()), ""
        try:
            print(json.dumps([source, date, variables]), file=child.stdin, flush=True)
            line = child.stdout.readline()
        finally:
            if not line:  # The child was stopped, or this process was interrupted.
                _stop(child)
                _child.cache_clear()
    reply = json.loads(line) if line else {"error": f"it ran for over {_SECONDS} seconds"}
    if "error" in reply:
        raise jinja2.TemplateError(reply["error"])
    return reply["text"]


@functools.cache
def _child(parent: int) -> Any:
    """Starts the child of one process. It has its own session, so Ctrl-C does not reach it."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    child = subprocess.Popen([sys.executable, "-P", __file__], start_new_session=True, **pipes)
    atexit.register(_stop, child)
    return child


def _stop(child: subprocess.Popen) -> None:
    with child:
        child.kill()


def _serve() -> None:
    with contextlib.suppress(ValueError):  # macOS takes no such limit, and relies on the timer.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)  # Its signal ends the process.
        source, date, variables = json.loads(line)
        now = datetime.datetime.fromisoformat(date)
        try:
            text = _compiled(source).render(variables, strftime_now=now.strftime)
            reply = {"text": text} if len(text) < len(line) + _OWN_CHARS else {"error": _TOO_LARGE}
        except (MemoryError, OverflowError):
            reply = {"error": _TOO_LARGE}
        except Exception as error:  # A template can raise anything that Python can.
            reply = {"error": str(error)[:300] or type(error).__name__}
        print(json.dumps(reply), flush=True)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source, {"raise_exception": _raise})


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the model's turns for `transformers`, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which would escape HTML characters."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


if __name__ == "__main__":
    _serve()
