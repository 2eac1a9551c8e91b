"""Sends timed completions of random tokens to a pdserve router."""

import asyncio
import base64
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from pdserve_api.errors import UserError
from pdserve_tools.plan.traffic import Job

_SILENCE_SECONDS = 600
_MAX_ERROR_CHARACTERS = 300


class Client:
    """No two of its prompts share a page, so none is found in the prefix cache."""

    def __init__(self, session: aiohttp.ClientSession, url: str, api_key: str | None) -> None:
        self.url = url
        self.max_length = 0
        self._session = session
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._model = ""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, url: str, api_key: str | None = None) -> AsyncIterator["Client"]:
        """Whatever goes wrong with a request in the block becomes a `UserError`."""
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS)
        try:
            async with aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), timeout=timeout
            ) as session:
                client = cls(session, url, api_key)
                card = (await client.get("/v1/models"))["data"][0]
                client._model, client.max_length = card["id"], int(card["max_model_len"])
                yield client
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UserError(f"a request to {url} or its workers failed: {error or 'no answer'}") from None

    async def get(self, path: str) -> Any:
        async with self._request("GET", path) as response:
            return await response.json()

    async def worker_metric(self, url: str, name: str) -> float:
        """Workers serve their metrics without the key."""
        async with self._session.get(f"{url}/metrics", allow_redirects=False, raise_for_status=True) as page:
            families = text_string_to_metric_families(await page.text())
        return sum(each.value for family in families for each in family.samples if each.name == name)

    async def complete(self, prompt: int, output: int) -> Any:
        """Returns the whole reply. Unlike a stream, it costs the router and this process nearly nothing."""
        async with self._request("POST", "/v1/completions", self._body(prompt, output)) as response:
            return await response.json()

    async def describe(self, png: bytes) -> Any:
        """Returns a reply of one token to a chat with this image."""
        url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        turn = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        body = {"model": self._model, "messages": [turn], "max_tokens": 1, "temperature": 0}
        async with self._request("POST", "/v1/chat/completions", body) as response:
            return await response.json()

    async def stream(self, prompt: int, output: int, on_tokens: Callable[[int], None]) -> None:
        body = self._body(prompt, output) | {"stream": True, "return_token_ids": True}
        async with self._request("POST", "/v1/completions", body) as response:
            unfinished = b""
            async for data in response.content.iter_any():
                events, _, unfinished = (unfinished + data).rpartition(b"\n\n")
                if b'data: {"error"' in events:
                    raise UserError(
                        f"a stream from {self.url} failed: {_printable(events.split(b'data: ')[-1])}"
                    )
                if count := events.count(b'"token_ids":['):  # without speculation, an event has one token
                    on_tokens(count)

    async def replay(self, jobs: list[Job]) -> None:
        """Sends each job at its arrival, in seconds from now, and notes its times."""
        start = time.perf_counter()

        async def send(job: Job) -> None:
            def note(_: int) -> None:
                job.last_token = time.perf_counter() - start
                job.first_token = min(job.first_token, job.last_token)

            await asyncio.sleep(job.arrival - (time.perf_counter() - start))
            await self.stream(job.prompt, job.output, note)

        await asyncio.gather(*map(send, jobs))

    def _body(self, prompt: int, output: int) -> dict[str, object]:
        return {
            "model": self._model,
            "prompt": list(random.randbytes(prompt)),  # every vocabulary has 256 tokens
            "max_tokens": output,
            "temperature": 0,
            "ignore_eos": True,
        }

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._session.request(
            method, self.url + path, json=body, headers=self._headers, allow_redirects=False
        ) as response:
            if response.status != 200:
                text = _printable(await response.content.read(_MAX_ERROR_CHARACTERS))
                raise UserError(f"{self.url}{path} answered {response.status}: {text}")
            yield response


def _printable(text: bytes) -> str:
    return "".join(filter(str.isprintable, text[:_MAX_ERROR_CHARACTERS].decode(errors="replace")))
