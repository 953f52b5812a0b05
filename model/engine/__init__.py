"""Runs a sampler on many requests at once.

`slots` has the pure functions for the device, `prepared` compiles them by way of `programs`, and
`loop` calls them from the host.
"""
