"""Errors, limits and file handling that every part shares."""
