"""Cases for the ops that only DeepSeek, GLM and Kimi need. The model cases have those models' shapes."""

from pdserve_kernels.formats.rows import BFLOAT16, FLOAT32, FP8, MXFP4, MXFP8, NVFP4, fp8_with_tail
from pdserve_kernels.interface import Blocks, ExpertGroups
from pdserve_tools.selftest.cases.caches import compress, rotate, rotate_tails, write_entries, write_ring
from pdserve_tools.selftest.cases.inputs import Layout, Packing
from pdserve_tools.selftest.cases.latent_attention import latent_attention, layer_norm, sigmoid_gate
from pdserve_tools.selftest.cases.moe import experts, packed_linear, route, route_by_sigmoid
from pdserve_tools.selftest.cases.recurrent import delta_attention, mix_depths
from pdserve_tools.selftest.cases.residual import collapse, expand, mix, ngram_embed, ngram_update
from pdserve_tools.selftest.cases.sparse_attention import Reach, attention, combine, index

FP8_128, FP8_32 = Packing("e4m3", (128, 128)), Packing("e4m3", (32, 32))
FP8_ROWS, FP4_ROWS, UNQUANTISED = Packing("e4m3", (1, 32)), Packing("e2m1", (1, 32)), Packing(None)
NVFP4_ROWS, INT4_ROWS = Packing("e2m1", (1, 16), "e4m3"), Packing("int4", (1, 32), "bfloat16")

_RAGGED = Layout([(1, 12), (0, 0), (5, 27), (1, 1), (3, 3), (0, 0)], page_tokens=12)
_CHUNKS = Layout([(37, 81), (0, 0), (1, 24), (6, 6)], page_tokens=12)
_LONG = Layout([(2, 700), (1, 3)], table_tokens=1024)
_TAIL = fp8_with_tail(16)
EDGE_CASES = [
    rotate(9, 3, 80, 16, norm=True),
    rotate(9, 2, 64, 64, ratio=3),
    *(rotate(9, 1, 128, 16, rows, norm=True) for rows in (FLOAT32, MXFP8, _TAIL)),
    *(rotate(9, 3, 40, 16, rows, ratio=2) for rows in (BFLOAT16, NVFP4, MXFP4, FP8)),
    rotate_tails(9, 3, 80, 16),
    rotate_tails(9, 40, 24, 24, inverse=True),
    write_ring(_CHUNKS, MXFP4, 32, window=4),
    write_ring(_RAGGED, FLOAT32, 300, window=4),
    write_entries(_CHUNKS, _TAIL, 64, ratio=3),
    compress(_RAGGED, 48, ratio=3, overlap=True),
    compress(_CHUNKS, 32, ratio=12, bias=False),
    index(_RAGGED, 32, 32, FP8, ratio=2, topk=4),
    index(Layout([(3, 23), (1, 1)]), 20, 48, MXFP4, ratio=1, topk=4, blocks=Blocks(3, 2)),
    index(Layout([(3, 40), (1, 1)]), 32, 32, MXFP4, ratio=1, topk=4, blocks=Blocks(4, 5)),
    index(_LONG, 4, 32, FLOAT32, ratio=1, topk=5),
    combine(_CHUNKS, Reach(8, ratio=4, topk=6), MXFP8),
    combine(_LONG, Reach(8, ratio=2), MXFP8),
    combine(_RAGGED, Reach(8, causal=False), MXFP8),
    attention(_RAGGED, Reach(8, ratio=2, topk=4), 4, 64, MXFP8, NVFP4, rotated=16),
    attention(_LONG, Reach(40, ratio=8), 18, 96, _TAIL, rotated=16, norm=True),
    attention(Layout([(5, 5), (2, 40)]), Reach(8, causal=False), 3, 48, BFLOAT16),
    latent_attention(_RAGGED, 3, 32, 8),
    latent_attention(_LONG, 20, 80, 24),
    latent_attention(Layout([(2, 20)]), 70, 16, 16),
    latent_attention(Layout([(3, 2050)]), 2, 16, 16),
    latent_attention(_RAGGED, 4, 32, 16, topk=6),
    latent_attention(Layout([(3, 400), (1, 3)]), 2, 48, 16, topk=300),
    layer_norm(37, 72),
    sigmoid_gate(9, 300),
    packed_linear(3, 1088, 70, FP8_128),
    packed_linear(37, 80, 40, FP8_32, groups=2),
    packed_linear(70, 96, 33, FP4_ROWS),
    packed_linear(5, 200, 20, Packing("e4m3", (7, 48), "float32")),
    packed_linear(3, 1088, 20, NVFP4_ROWS),
    packed_linear(20, 80, 33, INT4_ROWS, groups=2),
    packed_linear(5, 33, 1, UNQUANTISED),
    route(37, 12, 3),
    route(37, 12, 3, by_token=True),
    route_by_sigmoid(37, 12, 3),
    route_by_sigmoid(37, 15, 4, ExpertGroups(5, 2)),
    experts(5, 64, 32, FP4_ROWS, count=2, top=2, soft_limits=(1, 4)),
    experts(1, 64, 32, FP4_ROWS, count=5, top=3),
    experts(24, 64, 32, FP8_32, count=3, top=2),
    experts(7, 48, 32, NVFP4_ROWS, count=3, top=2),
    experts(7, 64, 32, INT4_ROWS, count=3, top=2),
    experts(5, 48, 1040, FP8_128),
    mix(9, 4, 272, updated=True),
    mix(3, 3, 20, iterations=2),
    mix(37, 4, 16, head=True),
    collapse(37, 4, 72, updated=True),
    collapse(3, 3, 72, norm=False),
    expand(9, 3, 300),
    ngram_embed(_RAGGED, 4, 2, 96, FP8_ROWS),
    ngram_embed(_RAGGED, 2, 3, 20, UNQUANTISED),
    ngram_update(9, 4, 72),
    delta_attention(_RAGGED, 2, 16),
    delta_attention(Layout([(22, 60)]), 1, 40, taps=2, replayed=17),
    delta_attention(Layout([(1, 4)]), 5, 8, replayed=0),
    mix_depths(37, 3, 72),
    mix_depths(3, 0, 16),
]

_DECODE = Layout([(1, 20_000)] * 4, page_tokens=128, table_tokens=2**20)
_VERIFY = Layout([(6, 4096)] * 8, page_tokens=128, table_tokens=2**20)
_PREFILL = Layout([(1024, 4096)], page_tokens=128)
_V4_ROWS = fp8_with_tail(64)
MODEL_CASES = [
    rotate(1024, 64, 512, 64, norm=True),
    rotate_tails(1024, 64, 512, 64, inverse=True),
    *(rotate(1024, 1, 512, 64, rows, norm=True) for rows in (_V4_ROWS, MXFP8)),
    rotate(1024, 1, 512, 64, NVFP4, ratio=2),
    *(rotate(1024, 32, 128, 64, rows) for rows in (FP8, MXFP4)),
    rotate(1024, 1, 576, 64, BFLOAT16),
    write_ring(_VERIFY, MXFP8, 512, window=128),
    write_entries(_PREFILL, _V4_ROWS, 512, ratio=4),
    compress(_PREFILL, 512, ratio=128),
    compress(_PREFILL, 128, ratio=4, overlap=True),
    compress(_VERIFY, 512, ratio=2, bias=False),
    index(_PREFILL, 64, 128, FP8, ratio=4, topk=512),
    index(_DECODE, 32, 128, MXFP4, ratio=1, topk=512, blocks=Blocks(8, 2048)),
    index(Layout([(4, 20_000)] * 2, page_tokens=64), 32, 128, FP8, ratio=1, topk=2048),
    combine(_PREFILL, Reach(128, ratio=4, topk=512), MXFP8),
    combine(_DECODE, Reach(128, ratio=128), MXFP8),
    attention(_PREFILL, Reach(128, ratio=4, topk=512), 64, 512, _V4_ROWS),
    attention(_DECODE, Reach(128, ratio=128), 64, 512, _V4_ROWS, rotated=64, norm=True),
    attention(_VERIFY, Reach(128, ratio=1, topk=512), 16, 512, MXFP8, NVFP4),  # one rank of four
    attention(_PREFILL, Reach(128, ratio=2, topk=512), 64, 512, MXFP8, NVFP4),
    attention(_DECODE, Reach(128, ratio=2, topk=512), 24, 512, MXFP8, NVFP4, rotated=64),
    latent_attention(Layout([(4, 4096)] * 8, page_tokens=64, table_tokens=2**18), 8, 512, 64),
    latent_attention(Layout([(256, 4096)], page_tokens=64), 64, 512, 64),
    latent_attention(Layout([(4, 20_000)] * 2, page_tokens=64), 16, 512, 64, topk=2048),
    latent_attention(Layout([(40, 4096)], page_tokens=64), 64, 512, 64, topk=2048),
    layer_norm(1024, 128),
    sigmoid_gate(1024, 12288),
    packed_linear(1, 4096, 1024, FP8_128, groups=8),
    packed_linear(1024, 1024, 32768, FP8_128),
    packed_linear(1, 8192, 5120, FP8_32),
    packed_linear(48, 1280, 32768, FP8_32),
    packed_linear(1024, 1536, 24576, Packing("e4m3", (128, 128), "float32")),
    packed_linear(32, 192, 512, UNQUANTISED, groups=16),
    packed_linear(1024, 512, 256, UNQUANTISED, groups=64),
    route(1024, 384, 6),
    route(1024, 256, 6, by_token=True),
    route_by_sigmoid(64, 256, 8, ExpertGroups(8, 4)),
    route_by_sigmoid(64, 896, 16),
    experts(48, 5120, 2304, FP8_32),
    experts(1, 4096, 2048, FP4_ROWS, count=256, top=6),
    experts(8192, 5120, 2304, FP4_ROWS, count=384, top=6),
    *(experts(rows, 6144, 2048, NVFP4_ROWS, count=64, top=8) for rows in (4, 1024)),
    *(experts(rows, 7168, 2048, INT4_ROWS, count=48, top=8) for rows in (4, 1024)),
    experts(256, 3584, 3072, FP4_ROWS, count=112, top=16, soft_limits=(4, 25)),
    mix(48, 4, 5120, updated=True),
    mix(48, 4, 4096, head=True),
    collapse(1024, 4, 5120, updated=True),
    expand(1024, 4, 5120),
    ngram_embed(_PREFILL, 4, 8, 256, FP8_ROWS),
    ngram_update(1024, 4, 5120),
    *(delta_attention(layout, 12, 128) for layout in (_VERIFY, _PREFILL)),  # one rank of eight
    mix_depths(1024, 8, 7168),
]
