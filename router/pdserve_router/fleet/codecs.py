"""Fetches tokenizers from the workers, so that the router needs no access to the model."""

import asyncio
import weakref

import aiohttp
import msgspec

from pdserve_api.keys import Keys, authorization
from pdserve_api.wire import SILENCE_SECONDS, TOKENIZER_PATH, TokenizerFiles
from pdserve_router.text.codec import Codec

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)


class UnusableWorkerError(Exception):
    """The worker answers, but cannot serve this router."""


class Codecs:
    """Caches one codec for each tokenizer fingerprint, while a worker or a request uses it."""

    def __init__(self, session: aiohttp.ClientSession, secret: Keys) -> None:
        self._session = session
        self._secret = secret
        self._codecs: weakref.WeakValueDictionary[str, Codec] = weakref.WeakValueDictionary()
        self._loading = asyncio.Lock()

    async def get(self, fingerprint: str, worker_url: str) -> Codec:
        async with self._loading:
            if (codec := self._codecs.get(fingerprint)) is None:
                codec = self._codecs[fingerprint] = await self._load(fingerprint, worker_url)
            return codec

    async def _load(self, fingerprint: str, worker_url: str) -> Codec:
        try:
            async with self._session.get(
                worker_url + TOKENIZER_PATH,
                headers=authorization(self._secret),
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as response:
                response.raise_for_status()
                files = msgspec.msgpack.decode(await response.read(), type=TokenizerFiles)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            raise UnusableWorkerError(f"cannot fetch its tokenizer: {error}") from None
        if files.fingerprint != fingerprint:
            raise UnusableWorkerError("its tokenizer is not the one that it announced")
        try:
            return await asyncio.to_thread(Codec, files)
        except Exception as error:  # `tokenizers` raises no narrower class
            raise UnusableWorkerError(f"cannot load its tokenizer: {error}") from None
