"""Files as phones and tools save them give the pixels that a viewer shows."""

import contextlib
import io
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from pdserve_api import image_processors as processors
from pdserve_api.image_files import ImageError, read_header
from pdserve_worker.pixels import decoders
from pdserve_worker.pixels.tiles import tiles_of
from tests.support.images import noise, saved

AS_IT_IS = processors.KimiK25(token_id=0, patch=1, merge=1, most_patches=10**6, most_patches_across=1000)
PICTURE = noise(48, 32)
GREY = PICTURE.convert("L")
DEEP = Image.fromarray(np.array(GREY).astype(np.uint16) * 257)


def seen(data):
    width, height = size = read_header(data).upright_size
    return np.frombuffer(tiles_of(data, AS_IT_IS, size), np.uint8).reshape(height, width, 3).astype(int)


def holed(mode):
    image = PICTURE.convert(mode)
    image.paste(0, (0, 0, 8, 8))
    return image


def keyed(image):
    return Image.open(io.BytesIO(saved(image, transparency=image.getpixel((0, 0)))))


def on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


FILES = {
    "grey": (saved(GREY), GREY, 0),
    "one bit": (saved(GREY.convert("1")), GREY.convert("1"), 0),
    "16 bits": (saved(DEEP), GREY, 0),
    "16 bits, one clear": (saved(DEEP, transparency=257 * GREY.getpixel((0, 0))), on_white(keyed(GREY)), 0),
    "lossy webp": (saved(GREY, "WEBP", quality=100), GREY, 6),
    "padded": (saved(GREY, "JPEG", quality=100).replace(b"\xff\xc0", b"\0\xff\xff\xc0", 1), GREY, 3),
    "alpha": (saved(holed("RGBA")), on_white(holed("RGBA")), 0),
    "grey alpha": (saved(holed("LA")), on_white(holed("LA")), 0),
    "palette": (saved(holed("RGBA").quantize()), on_white(holed("RGBA").quantize()), 1),
    "animated": (saved(GREY, "GIF", save_all=True, append_images=[PICTURE]), GREY, 0),
    "webp": (saved(holed("RGBA"), "WEBP", lossless=True), on_white(holed("RGBA")), 0),
    "cmyk": (saved(PICTURE.convert("CMYK"), "JPEG", quality=100), PICTURE, 6),
    "progressive": (saved(PICTURE, "JPEG", quality=100, subsampling=0, progressive=True), PICTURE, 6),
    "two pictures": (saved(GREY, "MPO", quality=100, save_all=True, append_images=[PICTURE]), GREY, 3),
    "bytes after it": (saved(GREY, "JPEG", quality=100) + b"a phone's video", GREY, 3),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_it_looks(name):
    data, expected, tolerance = FILES[name]
    assert np.abs(seen(data) - np.array(expected.convert("RGB"))).max() <= tolerance


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_exif_orientation(kind):
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        data = saved(PICTURE, kind, exif=exif)
        assert (seen(data) == np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))).all()


def claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return saved(PICTURE)[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(PICTURE)[33:]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (claiming(9000, 9000), "above the limit"),
        (claiming(60_000, 60_000), "above the limit"),
        (claiming(5000, 2), "200 times"),
        (saved(PICTURE, "TIFF"), "is not a PNG"),
        (b"", "is not a PNG"),
        (saved(PICTURE, "JPEG")[:100], "cut short"),
        (b"\xff\xd8" + b"\xff" * 99_999, "more than 65,536 parts"),
    ],
    ids=range(7),
)
def test_the_header_is_enough_to_refuse(data, words):
    with pytest.raises(ImageError, match=words):
        read_header(data)


def with_chunk(kind, content):
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
    return saved(PICTURE)[:33] + chunk + saved(PICTURE)[33:]


def test_a_header_costs_no_memory_whatever_it_points_to():
    """Each of these EXIF entries is as long as the whole table, and Pillow would copy them all."""
    entries = b"".join(struct.pack("<HHII", tag, 7, 24_000, 8) for tag in range(1000, 3000))
    data = with_chunk(b"eXIf", b"II*\0" + struct.pack("<IH", 8, 2000) + entries + bytes(4))
    tracemalloc.start()
    header, peak = read_header(data), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert header == ("png", 48, 32, 1)
    assert peak < len(data)


def test_a_header_that_is_cut_or_changed_gives_only_image_errors():
    draw, (exif := Image.Exif())[0x0112] = random.Random(0), 6
    for kind in ("JPEG", "PNG", "WEBP", "GIF"):
        whole, refused = saved(PICTURE, kind, exif=exif), 0
        for length in range(400):
            changed = bytearray(whole)
            changed[length] = draw.randrange(256)
            for data in (whole[:length], bytes(changed)):
                try:
                    assert min(read_header(data).upright_size) > 0
                except ImageError:
                    refused += 1
        assert refused > 10


async def test_a_decoding_process_keeps_to_its_limits_and_is_replaced(monkeypatch):
    monkeypatch.setattr(decoders, "PIECE_BYTES", 1000)
    edited = with_chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(2**21)))
    with contextlib.closing(decoders.Decoders(AS_IT_IS, 1)) as pool:
        with pytest.raises(ImageError, match="is damaged"):
            await pool.decode([edited[:-999]], PICTURE.size, is_tiled=True)
        with monkeypatch.context() as patch, pytest.raises(ImageError, match="could not be decoded within"):
            patch.setattr(decoders, "MAX_SECONDS", 0.001)
            await pool.decode([saved(Image.new("1", (4000, 4000)))], (4000, 4000), is_tiled=True)
        pieces = await pool.decode([edited[:99], edited[99:]], PICTURE.size, is_tiled=True)
        assert await pool.decode([edited], PICTURE.size, is_tiled=False) == pieces
    assert b"".join(pieces) == PICTURE.tobytes()
    assert len(pieces) == 5


def test_sizes_match_transformers_at_the_published_settings():
    smol = processors.Idefics3(token_id=0, patch=16, merge=4, longest_side=2048, tile=512)
    theirs = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}
    )
    qwen = processors.Qwen35(token_id=0, patch=16, merge=2, least_pixels=2**16, most_pixels=2**24)
    gemma = processors.Gemma4(token_id=0, patch=16, merge=3, most_tokens=280)
    sides = np.exp(np.random.default_rng(0).uniform(0, 9, (2000, 2))).astype(int).tolist()
    for width, height in (each for each in sides if max(each) <= 200 * min(each)):
        assert smol.layout(width, height).tiles == theirs.get_number_of_image_patches(height, width, {})[0]
        assert qwen.layout(width, height).tile[::-1] == smart_resize(height, width, 32, 2**16, 2**24)
        assert gemma.layout(width, height).tile[::-1] == get_aspect_ratio_preserving_size(
            height, width, 16, 2520, 3
        )
