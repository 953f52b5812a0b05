"""Runs a sampler on many requests at once.

`slots.py`, `causal_slots.py` and `masked_slots.py` have the pure functions that run on the device,
and `prepared.py` compiles them. `engine.py` calls them from the host, and keeps a `job.py` for each
request. `driver.py` chooses a decoder, and takes a list of requests through an engine.
"""
