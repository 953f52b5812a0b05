"""Runs a sampler on many requests at once.

`slots.py` has the pure functions that run on the device. `prepared.py` compiles them with the help
of `programs.py`, and `engine.py` calls them from the host.
"""
