"""Everything that a run stores: its record, checkpoints, logs and results."""
