"""A server on a thread of the test's process, and a client for it."""

import contextlib
import http.client
import json
import threading

import openai
import uvicorn
from helpers import wait_for

from diffcanvas.inference.server import listening
from diffcanvas.inference.server.app import make_app

HI = [{"role": "user", "content": "Hi"}]


class Served:
    def __init__(self, port, key="none"):
        self.port = port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=120
        )

    def chat(self, model, messages=HI, **options):
        return self.client.chat.completions.create(model=model, messages=messages, **options)

    def send(self, path, body=None, **headers):
        """Returns the open connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = body if isinstance(body, bytes | None) else json.dumps(body)
        headers = {"Content-Type": "application/json"} | headers
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, *request, **headers):
        with contextlib.closing(self.send(*request, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def answers(self):
        return self.ask("/health")[1]["answers"]


@contextlib.contextmanager
def serving(loaded, key=None, max_queue=32):
    app = make_app(
        {x: loaded.answerer(x) for x in loaded.evaluators}, api_key=key, max_queue=max_queue
    )
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with listening.bind("127.0.0.1", 0, key) as bound:
        (thread := threading.Thread(target=server.run, args=([bound],))).start()
        try:
            wait_for(lambda: server.started)
            yield Served(bound.getsockname()[1], key or "none")
        finally:
            server.should_exit = True
            thread.join()
