"""Reads users' files as examples."""
