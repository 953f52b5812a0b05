"""Turns a user's prompts and options into the engine's requests, and its tokens into text.

`generate`, `chat` and the server all ask through an `Answerer`.
"""
