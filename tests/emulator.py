"""Cloud Storage on 127.0.0.1, which counts what it serves and can be made to fail."""

import contextlib
import functools
import http.server
import logging
import re
import threading
from urllib.parse import unquote

import requests
from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.storage import Storage

# Set before the clients are imported, so that none looks for an account or a metadata server.
ANONYMOUS = {
    "FSSPEC_GCS_TOKEN": "anon",
    "GOOGLE_APPLICATION_CREDENTIALS": "",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
    "NO_GCE_CHECK": "true",
}


class Handler(server.RequestHandler):
    def send_header(self, name, value):
        if name == "Content-Length" and "alt=media" in self.path:
            self.server.served += int(value)
            if found := re.search(r"/b/([^/]+)/o/([^?]+)", self.path):  # TensorStore needs it.
                with contextlib.suppress(NotFound):
                    file = self.server.storage.get_file_obj(*map(unquote, found.groups()))
                    super().send_header("x-goog-generation", file["generation"])
        super().send_header(name, value)

    def answer(self):
        status = self.server.fault(self.command, unquote(self.path))
        if "/moveTo/" in self.path:  # The emulator lacks it, and its 501 would be retried for long.
            status = 400
        with self.server.lock:
            if status is None:
                return server.Router(self).handle(self.command)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status != "drop":
            body = b'{"error": {"code": %d, "message": "Not for this account."}}' % status
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = answer


class Emulator(http.server.ThreadingHTTPServer):
    """`fault(method, path)` gives None, a status to answer with, or "drop" to hang up."""

    request_queue_size = 256

    def __init__(self):
        self.storage, self.lock = Storage(use_memory_fs=True), threading.Lock()
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, self.storage))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"STORAGE_EMULATOR_HOST": self.url, "TENSORSTORE_GCS_HTTP_URL": self.url}
        self.mend()

    def mend(self):
        self.served, self.fault = 0, lambda method, path: None

    def make_bucket(self, name):
        buckets.create_bucket(name, self.storage)
        return f"gs://{name}"

    def upload(self, folder, bucket, prefix):
        for path in (path for path in folder.rglob("*") if path.is_file()):
            name = f"{prefix}/{path.relative_to(folder)}"
            requests.put(f"{self.url}/{bucket.removeprefix('gs://')}/{name}", path.read_bytes())
        return f"{bucket}/{prefix}"

    def handle_error(self, request, client_address):
        """A killed client hangs up."""


@contextlib.contextmanager
def running():
    for name in ("gcp_storage_emulator", "api"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with Emulator() as emulator:
        threading.Thread(target=emulator.serve_forever, daemon=True).start()
        try:
            yield emulator
        finally:
            emulator.shutdown()
