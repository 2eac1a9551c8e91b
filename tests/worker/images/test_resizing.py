"""A GPU's tiles are Pillow's, byte for byte. Triton's interpreter runs the kernels."""

import pytest
import torch

from pdserve_api.image_processors import BICUBIC, BILINEAR, LANCZOS, DeepseekV41, Gemma3, Idefics3, KimiK25
from pdserve_kernels.cuda.triton import launch
from pdserve_kernels.cuda.triton.resize import TritonResizer, resize_kernel
from pdserve_tools.tiny import write_tiny
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.assemble import assemble_target, with_vision
from pdserve_worker.pixels.tiles import pixels_of, tiles_of
from pdserve_worker.runner.images import ImageEncoder
from pdserve_worker.sequence import Encoding
from tests.kernels.ahead_of_time import compile_all
from tests.support.images import noise, saved
from tests.worker.images.same_tiles import assert_tiles_are_pillows

SHARED = {"token_id": 0, "patch": 4, "merge": 2}
CASES = {
    "tiles": (Idefics3(**SHARED, longest_side=32, tile=16, resample=LANCZOS), (21, 13)),
    "height first": (Gemma3(**SHARED, side=16, resample=BILINEAR), (24, 33)),
    "width first": (Gemma3(**SHARED, side=16, resample=BICUBIC), (24, 32)),
    "one pixel": (Gemma3(**SHARED, side=8, resample=LANCZOS), (1, 1)),
    "centred": (DeepseekV41(**SHARED, least_pixels=0, most_tokens=12), (41, 22)),
    "only padded": (KimiK25(**SHARED, most_patches=99, most_patches_across=99), (9, 5)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_tiles_are_pillows(name):
    processor, size = CASES[name]
    (picture := noise(*size)).putalpha(noise(*size, 1).convert("1"))
    assert_tiles_are_pillows(picture, processor, "cpu")


def test_an_encoder_that_resizes_between_steps_gives_the_same_embeddings(tmp_path, monkeypatch):
    folder = write_tiny("idefics3", tmp_path, images=True, draft=False)
    target = with_vision(assemble_target(Checkpoint(folder), torch.device("cpu"), "float32"), "prefill")
    encoder, file, size = ImageEncoder(target.vision.tower, target.model, 1), saved(noise(30, 9)), (30, 9)
    encoder.advance(Encoding(0, b"host", size, 1, [tiles_of(file, target.vision.processor, size)]))
    monkeypatch.setattr(encoder.tower.ops, "resizer", TritonResizer())
    assert not encoder.takes_tiles(size)
    assert encoder.takes_tiles((8000, 6000))
    encoder.advance(Encoding(0, b"device", size, 0, [pixels_of(file, size)[:99]]))
    encoder.advance(Encoding(0, b"device", size, 0, [pixels_of(file, size)[99:]]))
    encoder._takes_breaks, passes = True, []
    for step in range(1, 33):
        with launch.recording() as launches:
            encoder.advance(Encoding(0, b"device", size, step / 32, []))
        passes.append(sum(each.kernel is resize_kernel for each in launches))
    assert max(passes) == 1 < sum(passes), "each pass has a step of its own"
    assert encoder.embeddings[b"device"].equal(encoder.embeddings[b"host"])


def test_the_kernels_compile_once_for_all_sizes():
    with launch.recording() as launches:
        for size in ((1, 1), (512, 333)):
            list(TritonResizer()(torch.empty(720, 1280, 3, dtype=torch.uint8, device="meta"), size, LANCZOS))
    weights, resize = compile_all(launches, launch.META_CAPABILITY)
    assert "div.rn.f64" in weights.ptx
    assert not resize.spilled_bytes
