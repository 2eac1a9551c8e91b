"""A light streaming client, since it shares its cores with the server."""

import json
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from itertools import pairwise

from pdserve_api import UserError

_TIMEOUT_SECONDS = 300
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # every server is on loopback


def get(url: str) -> str:
    with _OPENER.open(url, timeout=_TIMEOUT_SECONDS) as response:
        return str(response.read().decode())


@dataclass(frozen=True)
class Reply:
    first_token_seconds: float
    stalls: list[float]  # seconds between one chunk of text and the next
    tokens: int
    prompt_tokens: int


class Client:
    def __init__(self, url: str, max_tokens: int) -> None:
        self._url = url
        self._defaults = {
            "model": json.loads(get(f"{url}/v1/models"))["data"][0]["id"],
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def chat(self, prompt: str, **options: float) -> Reply:
        body = self._defaults | options | {"messages": [{"role": "user", "content": prompt}]}
        request = urllib.request.Request(
            f"{self._url}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        started, arrivals, usage = time.perf_counter(), [], None
        try:
            with _OPENER.open(request, timeout=_TIMEOUT_SECONDS) as response:
                for line in response:
                    if not line.startswith(b"data: {"):
                        continue
                    if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                        raise UserError(f"a request failed: {event['error']}")
                    usage = event.get("usage") or usage
                    if any(choice["delta"].get("content") for choice in event["choices"]):
                        arrivals.append(time.perf_counter())
        except urllib.error.HTTPError as error:
            raise UserError(f"a request was refused: {error.read().decode(errors='replace')}") from None
        if usage is None:
            raise UserError("a stream ended without its usage, so its tokens cannot be counted")
        first = arrivals[0] if arrivals else time.perf_counter()
        stalls = [later - earlier for earlier, later in pairwise(arrivals)]
        return Reply(first - started, stalls, usage["completion_tokens"], usage["prompt_tokens"])
