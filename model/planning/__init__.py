"""Compiles programs from shapes alone, and counts what they cost. Running them is a later step."""
