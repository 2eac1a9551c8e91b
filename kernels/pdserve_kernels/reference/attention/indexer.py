"""Chooses entries, one sequence and one tile of rows at a time."""

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, Blocks, Candidates, RowCache
from pdserve_kernels.reference.common import best, read_entries, tiles


class Indexer:
    """Implements `Ops.indexer`."""

    def index_topk(
        self,
        queries: Tensor,
        head_weights: Tensor,
        keys: RowCache,
        batch: Batch,
        *,
        ratio: int,
        topk: int,
        within: Candidates | None = None,
        nominate: Blocks | None = None,
    ) -> tuple[Tensor, Candidates | None]:
        count, heads = head_weights.shape
        chosen = batch.positions.new_full((count, topk), -1)
        nominated = batch.positions.new_full((count, nominate.count if nominate else 0), -1)
        decoded = keys.row_format.decode(torch.unflatten(queries, 1, (heads, -1)), keys.width)
        visible_counts = (batch.positions + 1) // ratio
        for sequence in torch.unique(batch.row_sequences[visible_counts > 0]):
            (own_rows,) = torch.where(batch.row_sequences == sequence)
            entries = torch.arange(int(visible_counts[own_rows].max()), device=queries.device)
            pieces = tiles(len(entries), keys.width)
            for tile in tiles(len(own_rows), len(entries)):
                rows = own_rows[tile]
                scores = head_weights.new_empty(len(rows), len(entries))
                for piece in pieces:
                    piece_keys = read_entries(keys, batch.page_table[sequence], entries[piece])
                    _score(decoded[rows], head_weights[rows], piece_keys, scores[:, piece])
                visible = entries < visible_counts[rows, None]
                if nominate is not None:
                    nominated[rows] = _best_blocks(scores, visible_counts[rows, None], nominate)
                if within is not None:
                    visible &= _inside(within.blocks[rows], entries // within.size)
                chosen[rows] = best(scores, topk, visible)
        return chosen, Candidates(nominated, nominate.size) if nominate else None


def _score(queries: Tensor, head_weights: Tensor, keys: Tensor, out: Tensor) -> None:
    for tile in tiles(len(queries), queries.shape[1] * len(keys)):
        matches = (queries[tile].double() @ keys.T).relu_()
        out[tile] = (head_weights[tile, None].double() @ matches)[:, 0]


def _best_blocks(scores: Tensor, visible_counts: Tensor, blocks: Blocks) -> Tensor:
    hidden = torch.arange(scores.shape[1], device=scores.device) >= visible_counts
    masked = scores.masked_fill(hidden | scores.isnan(), -torch.inf)
    padded = torch.nn.functional.pad(masked, (0, -scores.shape[1] % blocks.size), value=-torch.inf)
    ratings = torch.unflatten(padded, 1, (-1, blocks.size)).amax(-1)
    numbers = torch.arange(ratings.shape[1], device=scores.device)
    newest = (visible_counts - 1) // blocks.size
    ratings = ratings.clamp(max=torch.finfo(torch.float32).max).masked_fill(numbers == newest, torch.inf)
    return best(ratings, blocks.count, numbers <= newest)


def _inside(candidates: Tensor, entry_blocks: Tensor) -> Tensor:
    """`[rows, entries]`: whether each entry's block is one of the row's candidates."""
    count = int(entry_blocks[-1]) + 1
    kept = torch.zeros(len(candidates), count + 2, dtype=torch.bool, device=candidates.device)
    return kept.scatter_(1, candidates.long().clamp(max=count) + 1, True)[:, entry_blocks + 1]
