"""An OpenAI-compatible server.

`app.py` has the routes. `bodies.py` reads a request, `worker.py` runs its answers, and
`responses.py` writes them.
"""
