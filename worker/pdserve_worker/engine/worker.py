"""Holds what one rank has loaded, and checks requests against it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pdserve_api.layout import StateLayout
from pdserve_api.wire import MAX_PROMPT_LOGPROBS, Request, TokenizerFiles, WorkerInfo
from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.cache.host_pool import HostPool
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.engine.adapter_bank import AdapterBank
from pdserve_worker.engine.batch_limits import BatchLimits
from pdserve_worker.engine.engine import Engine
from pdserve_worker.engine.image_checks import image_fault
from pdserve_worker.sequence import Sequence
from pdserve_worker.system.cores import Cores


class RankLayout(NamedTuple):
    group: int  # of DP attention
    layout: StateLayout


@dataclass(frozen=True)
class Worker:
    """What one rank has loaded. All ranks have the same `info` and limits, and use the same page numbers."""

    info: WorkerInfo
    tokenizer: TokenizerFiles
    limits: BatchLimits
    engine: Engine
    pool: Pool
    allocators: list[PageAllocator]  # one for each DP group
    cores: Cores
    mesh: Mesh
    ranks: list[RankLayout]
    adapters: AdapterBank
    host_pool: HostPool | None  # this rank's part of the host tier

    @property
    def kv_usage(self) -> float:
        return sum(allocator.usage for allocator in self.allocators) / len(self.allocators)

    def layouts_of(self, group: int) -> list[StateLayout]:
        return [rank.layout for rank in self.ranks if rank.group == group]

    def lacks_adapter(self, request: Request) -> bool:
        return bool(request.adapter) and request.adapter not in self.engine.codec.adapter_slots

    def validate(self, sequence: Sequence) -> str | None:
        """Returns why this worker cannot run the request. Routers check first; this guards the kernels."""
        request, limit, vocab_size = sequence.request, self.engine.limits.tokens, self.info.vocab_size
        if request.model != self.info.compatibility.model:
            return "the request was made for other weights or another tokenizer"
        if self.lacks_adapter(request):
            return f"the {self.info.role} worker does not have the request's adapter"
        if not request.prompt or len(request.emitted) >= request.max_tokens:
            return "the request has no prompt, or nothing left to generate"
        output = len(request.emitted) if self.info.role == "prefill" else request.max_tokens
        if (tokens := len(request.prompt) + output) > limit:
            return (
                f"prompt and output take {tokens} tokens, but the {self.info.role} worker's limit is {limit}"
            )
        if (
            request.prompt_logprobs
            and len(request.prompt) * (1 + (request.logprobs or 0)) > MAX_PROMPT_LOGPROBS
        ):
            return f"the prompt's logprobs and their alternatives would number over {MAX_PROMPT_LOGPROBS:,}"
        prompt = np.frombuffer(sequence.packed_prompt, np.int32)
        ids = [prompt.min(), prompt.max(), *request.emitted, *request.sampling.logit_bias]
        if min(ids) < 0 or max(ids) >= vocab_size:
            return f"a token id is outside the vocabulary of {vocab_size}"
        return image_fault(request, self.info.image_processor)
