"""Draws pictures, and gives workers prompts that have them."""

import asyncio
import base64
import contextlib
import hashlib
import io

import numpy as np
from PIL import Image

from pdserve_api import wire
from pdserve_api.image_files import read_header
from pdserve_api.link import connect
from pdserve_router.fleet.images import HeldImages
from pdserve_router.text import chat
from pdserve_router.text.codec import Codec
from pdserve_router.text.images import ImageFile, Pictures


def noise(width, height, seed=0, mode="RGB"):
    """Coarse, so that much of it survives shrinking."""
    values = np.random.default_rng(seed).integers(256, size=(9, 11, len(mode)), dtype=np.uint8)
    return Image.fromarray(values).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    data = data if isinstance(data, bytes) else saved(data)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(data):
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else data_url(data)}}


class Prompter:
    """Tokenises as a router would, and holds the files."""

    def __init__(self, worker):
        self.held, self.asked = HeldImages(), []
        self._codec, self._processor = Codec(worker.tokenizer), worker.info.image_processor
        self._holding = contextlib.ExitStack()

    def __call__(self, *parts):
        """Takes a user's texts, pictures and files, and returns fields of a request."""
        turn, files = chat.Turn("user", []), {}
        for each in parts:
            if not isinstance(each, str):
                data, each = (
                    each if isinstance(each, bytes) else saved(each),
                    chat.Image("", f"part {len(turn.parts)}"),
                )
                files[each.name] = ImageFile(
                    data, hashlib.sha256(data).digest(), read_header(data).upright_size
                )
            turn.parts.append(each)
        self._holding.enter_context(self.held.holding({file.digest: file.data for file in files.values()}))
        prompt = self._codec.prepare_chat(chat.Chat([turn]), 2**20, None, Pictures(self._processor, files))
        return {"prompt": prompt.tokens, "images": prompt.images}

    async def answer(self, link):
        while True:
            if isinstance(wanted := await link.receive(), wire.WantImage):
                self.asked.append(wanted)
                if piece := self.held.piece(wanted):
                    link.send(piece)


@contextlib.asynccontextmanager
async def prompter(pair):
    from tests.support.workers import SECRET

    served = pair.prefill or pair.decode
    async with connect(served.session, served.url + wire.ROUTER_LINK_PATH, SECRET, wire.ToRouter) as link:
        link.start_heartbeats()
        await link.receive()
        answering = asyncio.create_task((handle := Prompter(served.worker)).answer(link))
        try:
            yield handle
        finally:
            answering.cancel()
            await asyncio.gather(answering, return_exceptions=True)
