"""One decoder, described by a config."""
