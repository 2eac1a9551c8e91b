"""Sends the HTTP requests of `chat` and `bench` to an OpenAI-compatible server.

It follows no redirect and uses no proxy, so the key goes only where the user sent it.
"""

import contextlib
import http.client
import json
import ssl
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from pdserve_api.errors import UserError
from pdserve_api.launch import API_KEY_VARIABLE

SILENCE_SECONDS = 600
_MAX_LINE_BYTES = 16 * 2**20
_MAX_PAGE_BYTES = 64 * 2**20
_MAX_ERROR_CHARACTERS = 300


class RequestError(UserError):
    """One request failed. Its message is safe to print."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Endpoint:
    """An HTTP client for one server."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            parts, self._host = urlsplit(""), ""
        if parts.username is not None or parts.query:
            raise UserError(f"a URL takes no user or query; the key comes from {API_KEY_VARIABLE}")
        if parts.scheme not in ("http", "https") or not self._host:
            raise UserError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
        self._prefix = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._api_key = api_key
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"

    def get(self, path: str) -> str:
        with self.request(path) as response:
            return response.read(_MAX_PAGE_BYTES).decode(errors="replace")

    def first_model(self) -> str:
        with self.request("/v1/models") as response:
            return str(json.loads(response.read(_MAX_PAGE_BYTES))["data"][0]["id"])

    @contextlib.contextmanager
    def request(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        """Whatever goes wrong in the block, from a reset to a missing field, becomes a `RequestError`."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with contextlib.closing(self._connection()) as connection:
                connection.request(method, self._prefix + path, content, headers)
                with connection.getresponse() as response:
                    if response.status == 401:
                        raise RequestError(f"{self.url} needs its API key; set {API_KEY_VARIABLE} to it")
                    if response.status != 200:
                        message = self._quote(response.read(2**16))
                        raise RequestError(f"{path} answered {response.status}: {message}", response.status)
                    yield response
        except ConnectionRefusedError:
            raise RequestError(f"cannot connect to {self.url}; is a server running there?") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise RequestError(f"the connection to {self.url} failed: {cause}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise RequestError(f"{self.url}{path} does not answer as an OpenAI-compatible server") from None

    @contextlib.contextmanager
    def chat(self, body: Mapping[str, Any]) -> Iterator[Iterator[Any]]:
        """The events of a streamed chat. Errors in the block are treated as by `request`."""
        with self.request("/v1/chat/completions", {**body, "stream": True}) as response:
            yield self._events(response)

    def _events(self, response: http.client.HTTPResponse) -> Iterator[Any]:
        is_finished = False
        while line := response.readline(_MAX_LINE_BYTES):
            if not line.startswith(b"data:"):  # such as a keep-alive
                continue
            if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                break
            if (event := json.loads(data)).get("error"):
                raise RequestError(f"a stream failed: {self._quote(data)}")
            is_finished |= any(choice.get("finish_reason") for choice in event.get("choices") or [])
            yield event
        if not is_finished:
            raise RequestError("a stream ended before its reply was complete")

    def _quote(self, body: bytes) -> str:
        """Returns a server's error message without the key, and without control characters."""
        try:
            message = str(json.loads(body)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            message = body.decode(errors="replace")
        message = message.replace(self._api_key, "(the key)") if self._api_key else message
        return "".join(each if each.isprintable() else " " for each in message[:_MAX_ERROR_CHARACTERS])

    def _connection(self) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(
                self._host, self._port or 443, timeout=SILENCE_SECONDS, context=self._tls
            )
        return http.client.HTTPConnection(self._host, self._port or 80, timeout=SILENCE_SECONDS)
