"""Runs a sampler on many requests: `loop` on the host, `slots` on the device."""
