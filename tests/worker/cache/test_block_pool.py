"""The order in which a pool hands out its blocks."""

import random

from pdserve_worker.cache.block_pool import BlockPool


def test_few_blocks_or_many_are_the_lowest_that_are_free():
    pool, free, draw = BlockPool(500, 0, lambda *_: None), set(range(500)), random.Random(0)
    for _ in range(200):
        count = min(len(free), draw.choice([0, 1, 7, 150, 500]))
        blocks = pool.allocate(count)
        assert blocks == sorted(free)[:count]
        free -= set(blocks)
        held = sorted(set(range(500)) - free)
        pool.release(returned := draw.sample(held, draw.randint(0, len(held))))
        free |= set(returned)
