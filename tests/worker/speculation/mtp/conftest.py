import pytest

from pdserve_tools.tiny import write_tiny

SMALL = {
    "deepseek_v4": {
        "num_hidden_layers": 2,
        "compress_ratios": [0, 4],
        "sliding_window": 8,
        "hc_sinkhorn_iters": 2,
    },
    "deepseek_v3": {"num_hidden_layers": 2},
    # Four stages share these layers unevenly, and some begin with a layer that has no indexer.
    "glm_moe_dsa": {
        "num_hidden_layers": 5,
        "indexer_types": ["full", "shared", "shared", "full", "shared"],
        "index_topk": 8,
    },
}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A random float32 checkpoint of each family, with its MTP layer."""
    return {
        name: write_tiny(name, tmp_path_factory.mktemp(name), method="mtp", quantised=False, **sizes)
        for name, sizes in SMALL.items()
    }


@pytest.fixture(params=SMALL)
def folder(request, folders):
    return folders[request.param]
