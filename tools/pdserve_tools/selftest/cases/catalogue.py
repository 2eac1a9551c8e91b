"""All cases. Edge cases are small enough to interpret; model cases have real models' shapes."""

from pdserve_api.attention_backends import BACKENDS
from pdserve_kernels.interface import Ops
from pdserve_tools.selftest.cases import adapters, decoders, dense, large_families, paged, sampling
from pdserve_tools.selftest.cases.case import Case

_MODULES = (dense, paged, sampling, large_families, decoders, adapters)
EDGE_CASES: list[Case] = [case for module in _MODULES for case in module.EDGE_CASES]
MODEL_CASES: list[Case] = [case for module in _MODULES for case in module.MODEL_CASES]

# Large enough to time on a CPU, where the reference would need minutes for the model cases.
_SMALL_MODEL_CASES = [
    dense.rms_norm(2048, 1024),
    dense.linear(1, 4096, 4096),
    dense.gated_linear(1, 2048, 4096),
    dense.logits(1, 256, 49152),
    dense.embed(512, 4096, 1024),
    dense.take_rows(2048, 1024),
    dense.concat(1024, 1024, 1024),
    paged.rope_and_cache("512 rows", paged.Heads(16, 8, 128), [(512, 512)], norms=True),
    paged.attention("decode 2 x 2,048", paged.Heads(16, 8, 128), [(1, 2048)] * 2),
    sampling.sample("top-p", 16, 49152, {"temperature": (0.7,), "top_p": (0.9,)}),
    sampling.logprobs(16, 49152, 5),
]


def cases_for(ops: Ops) -> list[Case]:
    """Those that are worth their time with these ops."""
    if ops.device.type == "cuda":
        return MODEL_CASES
    if "sparse" not in BACKENDS[ops.name].capabilities:
        edges = dense.EDGE_CASES + paged.EDGE_CASES + sampling.EDGE_CASES + decoders.NATIVE_CASES
        return edges + adapters.EDGE_CASES + _SMALL_MODEL_CASES
    return EDGE_CASES
