"""Runs a sampler on many requests at once.

`slots.py` and `causal_slots.py` have the pure functions that run on the device, and `prepared.py`
compiles them. `engine.py` calls them from the host, and keeps a `job.py` for each request.
`driver.py` takes a list of requests through an engine.
"""
