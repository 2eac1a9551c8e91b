"""Where the delta rule's state lies in a slot."""

import torch

from pdserve_api.layout import GPU_PAGE_SIZE, StateLayout
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models.layers.delta_state import delta_components


def test_every_matrix_starts_on_a_cache_line():
    """Otherwise the compiler makes a GPU read and write it one value at a time."""
    layers = [delta_components(layer, range(3), 128, 4, "bfloat16") for layer in range(3)]
    layout = StateLayout(page_size=GPU_PAGE_SIZE, components=sum(layers, ()))
    pool = Pool(layout, 7, torch.device("meta"), slots=2)
    starts = [pool[matrix][slot].storage_offset() * 4 for _, matrix, *_ in layers for slot in range(2)]
    assert len(set(starts)) == 6
    assert {start % 128 for start in starts} == {0}
