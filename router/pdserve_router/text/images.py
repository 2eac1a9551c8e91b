"""Puts images into a prompt. Each passes through the chat format as a tag, and then becomes its tokens."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pdserve_api.chat_template import ChatTemplate
from pdserve_api.image_processors import ImageProcessor, ImageSpan, Size
from pdserve_router.errors import ApiError, ContextOverflowError
from pdserve_router.text.chat import IMAGE_TAG, Image, Json

_TAG_AMONG_PARTS = re.compile(f"\n?({IMAGE_TAG})\n?")  # with the newlines that joined a message's parts


class ImageFile(NamedTuple):
    """An image's file, and what its header says."""

    data: bytes
    digest: bytes  # of the cache's salt and the file
    size: Size  # upright


class Pictures(NamedTuple):
    """A chat's images, as one model will see them."""

    processor: ImageProcessor
    files: dict[str, ImageFile]  # by the name of their part

    def check_length(self, max_length: int) -> None:
        tokens = sum(self.processor.layout(*file.size).tokens for file in self.files.values())
        if tokens > max_length:
            raise ContextOverflowError(max_length, f"its images take {tokens} tokens")

    def write(self, segments: list[str], images: Sequence[Image]) -> list[str]:
        """Replaces each tag or placeholder. In a client's text, a placeholder has been escaped."""
        placeholder, written = self.processor.placeholder, []
        marker = placeholder.join(self.processor.around)
        pieces = [segment.replace(IMAGE_TAG, marker).split(placeholder) for segment in segments]
        if sum(map(len, pieces)) - len(pieces) != len(images):
            raise _misplaced()
        files = (self.files[image.name] for image in images)
        for first, *others in pieces:
            pairs = zip(others, files, strict=False)
            written.append(first + "".join(self.processor.text(*file.size) + text for text, file in pairs))
        return written

    def expand(self, tokens: list[int], images: Sequence[Image]) -> tuple[list[int], list[ImageSpan]]:
        """Repeats the token of each tile, which spares the tokenizer thousands of them."""
        token_id, files = self.processor.token_id, [self.files[image.name] for image in images]
        layouts = [self.processor.layout(*file.size) for file in files]
        if tokens.count(token_id) != sum(layout.tiles for layout in layouts):
            raise _misplaced()
        expanded, spans, taken = list[int](), list[ImageSpan](), 0
        for image, file, layout in zip(images, files, layouts, strict=True):
            start = len(expanded) + tokens.index(token_id, taken) - taken
            for _ in range(layout.tiles):
                place = tokens.index(token_id, taken)
                expanded += tokens[taken:place] + [token_id] * (layout.tokens // layout.tiles)
                taken = place + 1
            spans.append(self.processor.span(file.digest, image.name, file.size, start, len(expanded)))
        return expanded + tokens[taken:], spans


def takes_typed_parts(template: ChatTemplate) -> bool:
    """Whether the template writes something of its own for a part of type `image`."""
    text = {"type": "text", "text": "probe"}
    plain, shown = (
        template.probe([{"role": "user", "content": parts}]) for parts in ([text], [{"type": "image"}, text])
    )
    return plain != shown and "probe" in shown and str(text) not in shown


def needs_typed_parts(template: ChatTemplate) -> bool:
    """Whether the template leaves out content that is a string, as Idefics3's does."""
    plain, typed = (
        template.probe([{"role": "user", "content": content}])
        for content in ("probe", [{"type": "text", "text": "probe"}])
    )
    return "probe" in typed and "probe" not in plain


def with_typed_parts(message: Json, *, always: bool) -> Json:
    """Few templates expect parts in a tool's result, so there the tag stays in the text."""
    if not always and (message["role"] != "user" or IMAGE_TAG not in message["content"]):
        return message
    pieces = list(filter(None, _TAG_AMONG_PARTS.split(message["content"] or ""))) or [""]
    parts = [{"type": "image"} if each == IMAGE_TAG else {"type": "text", "text": each} for each in pieces]
    return message | {"content": parts}


def _misplaced() -> ApiError:
    return ApiError("this model's chat format and tokenizer do not give each image one place in the prompt")
