"""Reads `--cfg` and its flags, or a run's record and the flags, and builds the trainer."""
