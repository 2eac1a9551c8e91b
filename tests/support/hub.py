"""A stand-in for the Hugging Face hub on loopback, which has the same files in every repository."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_COMMIT = "c" * 40


@contextlib.contextmanager
def serve_hub(files, port=0):
    """Each entry that a test adds to `faults`, a status or "silence", is the answer to one look-up."""
    with ThreadingHTTPServer(("127.0.0.1", port), _Hub) as server:
        server.files, server.faults, server.ended = files, [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        fault = self.server.faults.pop(0) if path.startswith("/api/") and self.server.faults else None
        if fault == "silence":
            self.server.ended.wait()
        elif fault:
            self.answer(fault, b"", {"X-Error-Message": "Invalid credentials in Authorization header"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": _etag(b)} for n, b in files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": "owner/model", "sha": _COMMIT}).encode())
        elif content := files.get(path.rpartition("/")[2]):
            self.answer(200, content, {"ETag": _etag(content), "X-Repo-Commit": _COMMIT})
        else:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def _etag(content):
    return hashlib.sha1(content).hexdigest()
