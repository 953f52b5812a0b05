"""Checks of the machine that a model runs on. They need JAX alone."""
