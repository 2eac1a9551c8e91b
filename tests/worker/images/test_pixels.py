"""Files as phones and tools save them give the pixels that a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from pdserve_api import image_processors as processors
from pdserve_api.image_files import ImageError, upright_size
from pdserve_worker.models.vision.pixels import tiles_of
from tests.support.images import noise, saved

AS_IT_IS = processors.KimiK25(token_id=0, patch=1, merge=1, most_patches=10**6, most_patches_across=1000)
PICTURE = noise(48, 32)
GREY = PICTURE.convert("L")


def seen(data):
    width, height = size = upright_size(data)
    return np.frombuffer(tiles_of(data, AS_IT_IS, size), np.uint8).reshape(height, width, 3).astype(int)


def holed(mode):
    image = PICTURE.convert(mode)
    image.paste(0, (0, 0, 8, 8))
    return image


def on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


FILES = {
    "grey": (saved(GREY), GREY, 0),
    "one bit": (saved(GREY.convert("1")), GREY.convert("1"), 0),
    "16 bits": (saved(Image.fromarray(np.array(GREY).astype(np.uint16) * 257)), GREY, 0),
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
        (claiming(60_000, 60_000), "than the limit"),
        (claiming(5000, 2), "200 times"),
        (saved(PICTURE, "TIFF"), "is not a PNG"),
        (b"", "is not a PNG"),
    ],
    ids=range(5),
)
def test_the_header_is_enough_to_refuse(data, words):
    with pytest.raises(ImageError, match=words):
        upright_size(data)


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
