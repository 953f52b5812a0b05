"""Reinforcement learning. `batches.py` is the way in, and docs/rl.md the manual."""
