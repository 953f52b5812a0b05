"""A model's weights: their shapes and placement, and loading them from a run."""
