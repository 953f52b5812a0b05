"""One file for each kind of checkpoint."""
