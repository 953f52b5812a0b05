"""XManager launches."""
