"""Says how each family sizes an image, and which tokens stand for it in a prompt.

All of it follows from the image's width and height, so routers and decode workers need no pixels.
"""

import math
from typing import ClassVar, NamedTuple

from msgspec import Struct

Size = tuple[int, int]  # width, height
Colour = tuple[float, float, float]

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as Pillow and the processors' configs number them


class ImageSpan(Struct, frozen=True, array_like=True):
    """An image in a prompt. Tokens of text may lie between those of its tiles."""

    digest: bytes  # of the cache's salt and the file
    name: str  # of its part in the client's request, for errors
    size: Size
    start: int
    stop: int
    columns: int = 0  # of its tokens, if they have rotary positions by row and column
    is_whole: bool = False  # its tokens attend to each other, so no chunk may end among them

    @property
    def shift(self) -> int:
        """By how much the rotary positions after it differ from those that as much text would give."""
        tokens = self.stop - self.start
        return max(self.columns, tokens // self.columns) - tokens if self.columns else 0


class Checkers(Struct, frozen=True):
    """A chequered background, which shows a model that an image is transparent."""

    side: int
    greys: tuple[int, int]  # the first is at the top left


class Layout(NamedTuple):
    """How an image becomes the tower's input."""

    resizes: tuple[Size, ...]  # in turn
    canvas: Size  # on which the result is laid
    tile: Size  # the canvas is cut into these, and the tower sees each alone
    tokens: int  # that the tower's rows replace
    corner: Size = (0, 0)  # of the image on the canvas
    grey: int = 0  # of the rest of the canvas
    overview: bool = False  # the whole canvas follows, as one more tile

    @property
    def tiles(self) -> int:
        return math.prod(self.canvas) // math.prod(self.tile) + self.overview

    @property
    def pixel_bytes(self) -> int:
        return 3 * self.tiles * math.prod(self.tile)


class Processor(Struct, frozen=True, kw_only=True, tag=True):
    """What the families' processors share."""

    placeholder: ClassVar[str]  # the token that a chat template writes for an image
    around: ClassVar[tuple[str, str]] = ("", "")  # and what it writes before and after it
    has_axes: ClassVar[bool] = False  # an image's tokens have positions by row and column
    has_fixed_tiles: ClassVar[bool] = False  # they have one size, whatever the image's

    token_id: int
    patch: int  # its side, in pixels
    merge: int  # a token's side, in patches
    mean: Colour = (0.5, 0.5, 0.5)
    deviation: Colour = (0.5, 0.5, 0.5)
    resample: int = BICUBIC
    checkers: Checkers | None = None  # or else white
    whole_tokens: int = 0  # the most tokens of an image, if they attend to each other

    @property
    def cell(self) -> int:
        """A token's side, in pixels."""
        return self.patch * self.merge

    def layout(self, width: int, height: int) -> Layout:
        raise NotImplementedError

    def text(self, width: int, height: int) -> str:
        """Returns what replaces the placeholder. One token stands for all those of a tile."""
        return self.placeholder

    def span(self, digest: bytes, name: str, size: Size, start: int, stop: int) -> ImageSpan:
        columns = self.layout(*size).tile[0] // self.cell if self.has_axes else 0
        return ImageSpan(digest, name, size, start, stop, columns, self.whole_tokens > 0)

    def _whole(self, size: Size, canvas: Size | None = None) -> Layout:
        canvas = canvas or size
        return Layout((size,), canvas, canvas, math.prod(canvas) // self.cell**2)


class Idefics3(Processor, frozen=True, kw_only=True):
    """SmolVLM stretches an image to whole square tiles, and adds an overview."""

    placeholder = "<image>"
    has_fixed_tiles = True

    longest_side: int
    tile: int
    splits: bool = True

    def layout(self, width: int, height: int) -> Layout:
        long, short = self.longest_side, int(self.longest_side / (max(width, height) / min(width, height)))
        short = max(1, short + short % 2)
        first = (long, short) if width >= height else (short, long)
        tile, each = (self.tile, self.tile), (self.tile // self.cell) ** 2
        if not self.splits:
            return Layout((first, tile), tile, tile, each)
        long = _round_up(max(first), self.tile)
        short = _round_up(max(1, int(long / (max(first) / min(first)))), self.tile)
        canvas = (long, short) if first[0] >= first[1] else (short, long)
        layout = Layout((first, canvas), canvas, tile, 0, overview=canvas != tile)
        return layout._replace(tokens=each * layout.tiles)

    def text(self, width: int, height: int) -> str:
        layout, tile, edge = self.layout(width, height), self.placeholder, "<fake_token_around_image>"
        columns, rows = (range(1, 1 + side // self.tile) for side in layout.canvas)
        lines = ["".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) for row in rows]
        return "\n".join([*lines, "", ""] * layout.overview) + f"{edge}<global-img>{tile}{edge}"


class KimiK25(Processor, frozen=True, kw_only=True):
    """Kimi only ever shrinks an image, and pads it with black to whole tokens."""

    placeholder = "<|media_pad|>"
    around: ClassVar[tuple[str, str]] = ("<|media_begin|>image<|media_content|>", "<|media_end|>")

    most_patches: int
    most_patches_across: int

    def layout(self, width: int, height: int) -> Layout:
        patches = max(1, width // self.patch) * max(1, height // self.patch)
        longest = self.most_patches_across * self.patch
        scale = min(1.0, math.sqrt(self.most_patches / patches), longest / width, longest / height)
        width, height = (min(max(1, int(side * scale)), longest) for side in (width, height))
        return self._whole((width, height), (_round_up(width, self.cell), _round_up(height, self.cell)))


class KimiK3(KimiK25, frozen=True, kw_only=True):
    """K3 is also told the size that the image had."""

    around = ("", "")

    def text(self, width: int, height: int) -> str:
        return f"<|media_begin|>image {width}x{height}<|media_content|>{self.placeholder}<|media_end|>"


class DeepseekV41(Processor, frozen=True, kw_only=True):
    """V4.1 centres an image on grey. Its tokens are a start, rows that each end in a newline, and an end."""

    placeholder = "<｜deepseek_image｜>"  # noqa: RUF001

    least_pixels: int
    most_tokens: int
    most_aspect: float | None = None  # a wider image is squeezed

    def layout(self, width: int, height: int) -> Layout:
        is_squeezed = self.most_aspect is not None and width >= self.most_aspect * height
        canvas = self._canvas(int(height * (self.most_aspect or 0)) if is_squeezed else width, height)
        across, down = canvas
        if is_squeezed:
            size = canvas
        elif width / height > across / down:
            size = across, max(1, round(height / width * across))
        else:
            size = max(1, round(width / height * down)), down
        corner = round((across - size[0]) / 2), round((down - size[1]) / 2)
        return Layout((size,), canvas, canvas, self._tokens(canvas), corner, grey=127)

    def _canvas(self, width: int, height: int) -> Size:
        if width * height < self.least_pixels:
            growth = (self.least_pixels / (width * height)) ** 0.5
            width, height = int(width * growth), int(height * growth)
        canvas = _round_up(width, self.patch), _round_up(height, self.patch)
        if self._tokens(canvas) <= self.most_tokens:
            return canvas
        inner, slope, cell = self.most_tokens - 2, height / width, self.cell
        columns = math.sqrt(inner / slope + 0.25) - 0.5  # where rows * (columns + 1) is `inner`
        if columns < 1:
            return cell, inner // 2 * cell
        if columns * slope < 1:
            return (inner - 1) * cell, cell
        scale = min(int(columns) * cell / width, int(columns * slope) * cell / height)
        across, down = (max(1, int(side * scale / self.patch)) * self.patch for side in (width, height))
        return across, down

    def _tokens(self, canvas: Size) -> int:
        columns, rows = (math.ceil(side / self.cell) for side in canvas)
        return rows * (columns + 1) + 2


class Qwen35(Processor, frozen=True, kw_only=True):
    """Qwen stretches an image to whole tokens, within bounds on its pixels."""

    placeholder = "<|image_pad|>"
    around = ("<|vision_start|>", "<|vision_end|>")
    has_axes = True

    least_pixels: int
    most_pixels: int

    def layout(self, width: int, height: int) -> Layout:
        cell, sides = self.cell, (width, height)
        across, down = (round(side / cell) for side in sides)
        if across * down * cell**2 > self.most_pixels:
            excess = math.sqrt(width * height / self.most_pixels)
            across, down = (max(1, math.floor(side / excess / cell)) for side in sides)
        elif across * down * cell**2 < self.least_pixels:
            growth = math.sqrt(self.least_pixels / (width * height))
            across, down = (math.ceil(side * growth / cell) for side in sides)
        return self._whole((across * cell, down * cell))


class Gemma3(Processor, frozen=True, kw_only=True):
    """Gemma 3 stretches every image to one square."""

    placeholder = "<start_of_image>"
    has_fixed_tiles = True

    side: int

    def layout(self, width: int, height: int) -> Layout:
        return self._whole((self.side, self.side))

    def text(self, width: int, height: int) -> str:
        return f"\n\n{self.placeholder}<image_soft_token><end_of_image>\n\n"


class Gemma4(Processor, frozen=True, kw_only=True):
    """Gemma 4 scales every image to nearly the same number of tokens."""

    placeholder = "<|image|>"

    most_tokens: int

    def layout(self, width: int, height: int) -> Layout:
        scale = math.sqrt(self.most_tokens * self.cell**2 / (width * height))
        across, down = (math.floor(scale * side / self.cell) for side in (width, height))
        if not (across and down):
            longer = min(max(width, height) // min(width, height), self.most_tokens)
            across, down = (longer, 1) if across else (1, longer)
        return self._whole((across * self.cell, down * self.cell))

    def text(self, width: int, height: int) -> str:
        return f"<|image>{self.placeholder}<image|>"


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


ImageProcessor = Idefics3 | KimiK25 | KimiK3 | DeepseekV41 | Qwen35 | Gemma3 | Gemma4
