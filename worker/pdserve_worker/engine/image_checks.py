"""Makes sure that a router and a worker mean the same by a request's images."""

import msgspec
import xxhash

from pdserve_api.image_files import MAX_PIXELS
from pdserve_api.image_processors import ImageProcessor
from pdserve_api.wire import Request
from pdserve_worker.models.vision import Vision


def processor_fingerprint(vision: Vision | None) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(vision.processor)) if vision else ""


def image_fault(request: Request, processor: ImageProcessor | None) -> str | None:
    """Returns why the tower's rows would not fit the prompt."""
    earliest = 0
    for image in request.images:
        if processor is None:
            return "this model takes only text"
        (width, height), tokens = image.size, request.prompt[image.start : image.stop]
        if not (
            earliest <= image.start < image.stop <= len(request.prompt)
            and 0 < width <= width * height <= MAX_PIXELS
            and image == processor.span(image.digest, image.name, image.size, image.start, image.stop)
            and tokens[0] == processor.token_id
            and tokens.count(processor.token_id) == processor.layout(width, height).tokens
        ):
            return f"the prompt does not have the tokens of `{image.name}`"
        earliest = image.stop
    return None
