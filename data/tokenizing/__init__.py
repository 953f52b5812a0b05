"""Tokenizers, prompt templates and length checks."""
