"""Fetches image URLs, and only from the hosts in `router.imageHosts`."""

from collections.abc import Callable, Iterable
from http import HTTPStatus

import aiohttp
from aiohttp import hdrs
from yarl import URL

from pdserve_api.image_files import ImageError

MAX_REDIRECTS = 4
MAX_URL_CHARACTERS = 8192

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "Accept": "image/png, image/jpeg, image/webp, image/gif",
    "Accept-Encoding": "identity",
    "User-Agent": "pdserve",
}


class ImageHosts:
    """An entry is `HOST`, which allows the scheme's own port, or `HOST:PORT`."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self._hosts = frozenset(hosts)
        self._session: aiohttp.ClientSession | None = None

    async def fetch(self, address: str, count: Callable[[int, int], None]) -> list[bytes]:
        """Returns the file's pieces. `count` gets its size so far and the new bytes, and may refuse."""
        url = self._allowed(address, URL())
        self._session = session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # or one slow host could hold up all others
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        try:
            for _ in range(1 + MAX_REDIRECTS):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS:
                        return await _body(response, count)
                    url = self._allowed(response.headers.get(hdrs.LOCATION, ""), url)
        except (aiohttp.ClientError, ValueError) as error:
            raise ImageError(f"could not be fetched from {url.raw_host}: {type(error).__name__}") from None
        raise ImageError(f"is redirected more than {MAX_REDIRECTS} times")

    async def aclose(self) -> None:
        if self._session is not None:
            await self._session.close()

    def _allowed(self, address: str, before: URL) -> URL:
        """The URL that is checked is the very object that is fetched."""
        verb = "is redirected to" if before else "has"
        if len(address) > MAX_URL_CHARACTERS:
            raise ImageError(f"{verb} a URL of over {MAX_URL_CHARACTERS} characters that is no `data:` URL")
        try:
            url = before.join(URL(address))
            host, port = url.host_subcomponent, url.port
        except ValueError:
            raise ImageError(f"{verb} a malformed URL") from None
        if url.scheme not in ("http", "https") or not host:
            raise ImageError(f"{verb} a URL that is neither `data:` nor HTTP")
        if f"{host}:{port}" not in self._hosts and not (host in self._hosts and url.is_default_port()):
            raise ImageError(f"{verb} a host that is not in `router.imageHosts`; send it as a `data:` URL")
        return url


async def _body(response: aiohttp.ClientResponse, count: Callable[[int, int], None]) -> list[bytes]:
    if response.status != HTTPStatus.OK:
        raise ImageError(f"could not be fetched: its host answered with status {response.status}")
    count(response.content_length or 0, 0)
    pieces, size = [], 0
    async for piece in response.content.iter_any():
        count(size := size + len(piece), len(piece))
        pieces.append(piece)
    return pieces
