"""Compiles the grammar on its standard input, as a trial in a process of its own.

A schema of a few lines can take minutes or gigabytes to compile, and a thread cannot be stopped.
Here the operating system ends it, and the exit status tells.
"""

import contextlib
import resource
import signal
import sys

import llguidance

_SECONDS = 1  # Of CPU time.
_MEMORY_BYTES = 2**28

if __name__ == "__main__":
    with contextlib.suppress(ValueError):  # macOS takes no such limit, and relies on the timer.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)
    tokenizer = llguidance.LLTokenizer("byte")
    llguidance.LLMatcher(tokenizer, sys.stdin.read(), log_level=0).compute_bitmask()
