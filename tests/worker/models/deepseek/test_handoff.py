"""What must travel, and whom a worker refuses."""

import pytest
import torch

from pdserve_api.launch import Speculation
from pdserve_tools.tiny import write_tiny
from pdserve_worker.transfer.interface import as_pieces
from tests.support.workers import disaggregated, intercept_writes, linked, random_prompt, served
from tests.worker.models.deepseek.rig import DSPARK, record_draft_logits, settings_for

NAMES = {
    "deepseek_v4": {"window", "draft_window", "entries", "index_keys", "compressor_ring", "indexer_ring"},
    "deepseek_v41": {"window", "draft_window", "entries", "index_keys", "compressor_ring", "ngram_ring"},
}


class Forgetful:
    """Makes a prefill worker skip the bytes of `omitted`, a view of its pool."""

    def __init__(self):
        self.omitted = None

    def __call__(self, handoff):
        self._base = handoff._pool.data_ptr()
        intercept_writes(
            handoff, lambda write, orders: write([(to, self._kept(each)) for to, each in orders])
        )

    def _kept(self, pieces):
        for unit in () if self.omitted is None else self.omitted:
            start = unit.data_ptr() - self._base
            pieces = as_pieces(
                (first, destination + first - source, last - first)
                for source, destination, length in pieces.tolist()
                for end in [source + length]
                for stop in [start + -(-unit.nbytes // 16) * 16]
                for first, last in ((source, min(start, end)), (max(stop, source), end))
                if last > first
            )
        return pieces


async def test_leaving_out_any_one_component_shows(folder):
    """The first row that decode computes, at position 255, closes a group of every ratio."""
    forgetful, settings = Forgetful(), settings_for(folder, speculation=DSPARK, kv_cache_tokens=512)
    async with disaggregated(folder, prefill={"prepare": forgetful}, **settings) as pair:
        pool, drafted = pair.prefill.worker.pool, record_draft_logits(pair.decode.worker)

        async def outcome():
            drafted.clear()
            reply = await pair.generate(random_prompt(255), 3)
            assert reply.finish == "length"
            return reply, torch.cat([blocks[0] for blocks in drafted.values()]).tolist()

        expected = await outcome()
        assert {component.name for component in pool.layout.components} == NAMES[settings["architecture"]]
        for component in pool.layout.components:
            forgetful.omitted = pool[component]
            assert await outcome() != expected, f"nothing missed {component.label}"
        forgetful.omitted = None
        assert await outcome() == expected


@pytest.mark.parametrize(
    ("overrides", "settings", "named"),
    [
        ({"compress_ratios": [64, 4]}, {}, "layout.entries[0].ratio: prefill has 64, decode has 128"),
        (
            {},
            {"cache_rounding": False},
            "window[0].row_format: prefill has bfloat16, decode has fp8+16bfloat16",
        ),
        ({}, {"page_size": 32}, "layout.page_size: prefill has 32, decode has 16"),
        (
            {},
            {"speculation": Speculation(method="dspark", block_size=4)},
            "dspark_block_size: prefill has 4, decode has 5",
        ),
    ],
    ids=["ratios", "row formats", "page size", "block size"],
)
async def test_a_peer_that_differs_is_refused_by_name_and_not_remembered(
    tmp_path, overrides, settings, named
):
    layers = {"num_hidden_layers": 2, "compress_ratios": [128, 4], "dspark_target_layer_ids": [1]}
    ours = write_tiny("deepseek_v4", tmp_path / "ours", **layers)
    theirs = write_tiny("deepseek_v4", tmp_path / "theirs", **layers | overrides)
    common = settings_for(ours, speculation=DSPARK)
    async with (
        served(theirs, "prefill", **common | settings) as stranger,
        served(ours, "decode", **common) as decode,
        linked(decode, stranger) as pair,
    ):
        for attempt in (1, 2):
            returned = (await pair.generate(random_prompt(9))).returned
            assert returned.cause == "prefill_unavailable"
            assert named in returned.detail
            assert await stranger.metric("handshakes_total", result="refused") == attempt
        assert (await stranger.metric("kv_transfer_bytes_total"), stranger.steps) == (0, [])
        assert await decode.is_idle()
