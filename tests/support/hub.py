"""A stand-in for the Hugging Face hub on loopback, which has the same files in every repository.

Like some mirrors, it lists no trees and tells no sizes in a model's info.
"""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@contextlib.contextmanager
def serve_hub(files, port=0):
    """Each entry that a test adds to `faults`, a status or "silence", is the answer to one look-up.

    `commit` is what every branch stands for. The files in `withheld` can be looked up, but not downloaded.
    A download of one in `stalled` gets no answer. `damage` lists, by file, the bytes of its next downloads.
    `history` maps earlier commits to their files.
    """
    with ThreadingHTTPServer(("127.0.0.1", port), _Hub) as server:
        server.files, server.faults, server.ended = files, [], threading.Event()
        server.commit, server.withheld, server.requests = "c" * 40, set(), []
        server.history, server.stalled, server.damage = {}, set(), {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, history = urlsplit(self.path).path, self.server.history
        commit = next((each for each in history if each in path), self.server.commit)
        files, name = history.get(commit, self.server.files), path.partition("/resolve/")[2].partition("/")[2]
        self.server.requests.append((self.command, path))
        fault = self.server.faults.pop(0) if path.startswith("/api/") and self.server.faults else None
        if fault == "silence":
            self.server.ended.wait()
        elif fault:
            self.answer(fault, b"", {"X-Error-Message": "Invalid credentials in Authorization header"})
        elif "/tree/" in path:
            self.answer(404, b"")
        elif path.startswith("/api/"):
            info = {"id": "owner/model", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            self.answer(200, json.dumps(info).encode())
        elif name in self.server.withheld and self.command == "GET":
            self.answer(403, b"")
        elif name in self.server.stalled and self.command == "GET":
            self.server.ended.wait()
        elif content := files.get(name):
            wrong = self.server.damage.get(name) if self.command == "GET" else None
            self.answer(
                200, wrong.pop() if wrong else content, {"ETag": _etag(content), "X-Repo-Commit": commit}
            )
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
    """As on the hub: git's hash for a small file, and SHA-256 for a large one."""
    small = hashlib.sha1(b"blob %d\0" % len(content) + content)
    return (small if len(content) < 2**16 else hashlib.sha256(content)).hexdigest()


@contextlib.contextmanager
def hub_in_this_process(files, cache, monkeypatch):
    """Points this process's hub client at a stand-in."""
    from huggingface_hub import constants, hf_api

    with serve_hub(files) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr("pdserve_api.hub._RETRY_SECONDS", (0, 0, 0))
        yield server
