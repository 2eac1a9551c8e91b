"""Gets the grammar's masks for the drafted rows of one step. A row without its mask is never accepted."""

import torch

from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.runner.grammar import Grammars
from pdserve_worker.sequence import Sequence


class DraftMasks:
    """Starts on the masks before the forward pass, and collects those that are ready after it."""

    def __init__(self, grammars: Grammars | None, proposals: list[tuple[Sequence, list[int]]]) -> None:
        constrained = {
            each: drafted for each, drafted in proposals if drafted and each.mask and not each.mask.fault
        }
        self._grammars = grammars
        self._started = grammars.start_drafts(constrained) if grammars else {}

    def collect(self, mesh: Mesh, device: torch.device) -> dict[Sequence, list[bytes]]:
        """Ranks that sample the same rows keep only the masks that all of them have."""
        if self._grammars is None or not self._started:
            return {}
        masks = self._grammars.collect_drafts(self._started)
        counts = [len(own) for own in masks]
        for group in (mesh.tensor, mesh.context):
            if group.size > 1:
                counts = group.gather(torch.tensor(counts, device=device)).amin(0).tolist()
        return {each: own[:count] for each, own, count in zip(self._started, masks, counts, strict=True)}
