import pytest

from pdserve_tools.tiny import write_tiny

# One layer of each kind. A wide top-k makes nearly every index key count.
_COMMON = {"hc_sinkhorn_iters": 2, "index_n_heads": 8, "index_topk": 56}
_SMALL = {
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "dspark_target_layer_ids": [1, 2],
    },
    "deepseek_v41": {
        "num_hidden_layers": 4,
        "compress_ratios": [2, 2, 1, 1],
        "kv_source_layer_ids": [0, 2],
        "index_source_layer_ids": [0, 2, 3],
        "candidate_source_layer_id": 2,
        "candidate_topk_blocks": 20,
        "engram_layer_ids": [1],
        "dspark_target_layer_ids": [1, 3],
    },
}


@pytest.fixture(scope="session", params=_SMALL)
def folder(request, tmp_path_factory):
    """A quantised checkpoint of each family, with its draft and the real window of 128."""
    return write_tiny(
        request.param, tmp_path_factory.mktemp(request.param), **_COMMON | _SMALL[request.param]
    )
