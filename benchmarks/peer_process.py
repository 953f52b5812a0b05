"""Runs a peer's script in its own Python, and exchanges a line of JSON with it for each request."""

import contextlib
import json
import pathlib
import subprocess
import time


@contextlib.contextmanager
def asking(python, script, *arguments):
    """Yields a function from a request to the reply of a script in this folder."""

    def ask(request):
        time.sleep(0.1)  # Idle threads spin for a while, and would slow the other side.
        print(json.dumps(request), file=peer.stdin, flush=True)
        reply = json.loads(peer.stdout.readline())
        time.sleep(0.1)
        return reply

    command = [python, pathlib.Path(__file__).with_name(script), *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        yield ask
