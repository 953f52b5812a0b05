"""One training step: its state, its program, its microbatches and its memory."""
