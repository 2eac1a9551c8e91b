"""Every position's logits from our model, as a worker's steps compute them or in whole passes."""

import contextlib
import itertools
import random
from typing import NamedTuple
from unittest import mock

import torch

from pdserve_api.layout import whole_layout
from pdserve_kernels import reference
from pdserve_kernels.cuda.triton.products.packing import fp8_scaling
from pdserve_kernels.formats.matrices import PackedMatrix, quantise_inputs
from pdserve_kernels.reference import ReferenceOps
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models import family_of, load_model
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.runner.shapes import Shapes
from pdserve_worker.sequence import Span

_PAGE_SIZE = 16
_PACKING = "pdserve_kernels.cuda.triton.products.packing"


class Workload(NamedTuple):
    """Requests that are prefilled `chunk` rows at a time, and then decode side by side.

    All logits are `[positions, vocabulary]`, with the requests' `texts` back to back.
    """

    prompts: tuple[int, ...]  # their lengths
    chunk: int
    steps: int

    @property
    def texts(self):
        """Each request's prompt, and then the tokens that its decode steps are given."""
        draw = random.Random(0)
        return [draw.choices(range(3, 259), k=length + self.steps) for length in self.prompts]

    @property
    def is_decoded(self):
        return torch.cat([torch.arange(length + self.steps) >= length for length in self.prompts])


def reference_ops(device, dtype):
    """Each op computes in float64 and rounds its result to `dtype`. Checkpoints' bfloat16 stays as it is."""
    return ReferenceOps(device, torch.bfloat16, dtype)


def served_logits(folder, ops, workload, *, rounding):
    """From chunks that hold parts of several prompts, and then from replayed decode steps."""
    with contextlib.nullcontext() if rounding else mock.patch(f"{_PACKING}.fp8_scaling", return_value=None):
        batch = _Requests(folder, ops, workload.texts, rounding)
    rows = [
        (request, position) for request, length in enumerate(workload.prompts) for position in range(length)
    ]
    for start in range(0, len(rows), workload.chunk):
        chunk = itertools.groupby(rows[start : start + workload.chunk], key=lambda row: row[0])
        batch.advance({request: len(list(own)) for request, own in chunk})
    for _ in range(workload.steps):
        batch.advance(dict.fromkeys(range(len(workload.prompts)), 1))
    return batch.logits()


def reference_logits(folder, texts, device, dtype, *, rounding):
    """From the reference ops, in one pass over each text."""
    batch = _Requests(folder, reference_ops(device, dtype), texts, rounding)
    # Tiles that suit a CPU's caches would take a GPU thousands of launches.
    with (
        mock.patch("pdserve_kernels.reference.common.VALUES_AT_ONCE", 1 << 24),
        contextlib.ExitStack() as stack,
    ):
        for module in (reference.ops, reference.moe) if rounding and device.type == "cuda" else ():
            stack.enter_context(mock.patch.object(module, "_product", _with_fp8_inputs(module._product)))
        for request, text in enumerate(texts):
            batch.advance({request: len(text)})
    return batch.logits()


def _with_fp8_inputs(product):
    """Rounds the inputs that FP8 tensor cores take."""

    def rounding(x, weight):
        packed = getattr(weight, "data", weight)
        if isinstance(packed, PackedMatrix) and fp8_scaling(packed, getattr(weight, "groups", 1)):
            x = quantise_inputs(x.flatten(0, -2), packed).dequantise().double().view(x.shape)
        return product(x, weight)

    return rounding


class _Requests:
    """Their pages are shuffled, and the pool holds NaN wherever they have not written."""

    def __init__(self, folder, ops, texts, rounding):
        dtype, longest = str(ops.activation_dtype).removeprefix("torch."), max(map(len, texts))
        model = load_model(Checkpoint(folder), ops, dtype, longest, cache_rounding=rounding)
        layout, count = whole_layout(_PAGE_SIZE, model.components), len(texts)
        pool = Pool(layout, count * layout.pages_for(longest), ops.device, count)
        pool.poison_all()
        pages = random.Random(0).sample(range(pool.pages), pool.pages)
        self._pages = [pages[request::count] for request in range(count)]
        is_sparse = "sparse" in family_of(Checkpoint(folder)).attention_needs
        sizes = {"chunk_tokens": sum(map(len, texts)), "streams": count, "context": longest}
        self._runner = Runner(model, ops, pool, Shapes(**sizes, replay="padded", is_sparse=is_sparse))
        self._ops, self._head, self._texts = ops, model.head, texts
        self._logits = [[] for _ in texts]

    def advance(self, rows):
        """Runs one step, with so many more rows of each of these requests."""
        spans = []
        for request, count in rows.items():
            start = sum(map(len, self._logits[request]))
            tokens = self._texts[request][start : start + count]
            spans.append(Span(self._pages[request], start, tokens, count, request))
        logits = self._ops.logits(self._runner.forward(spans).hidden, self._head).cpu()
        for request, own in zip(rows, logits.split(list(rows.values())), strict=True):
            self._logits[request].append(own)

    def logits(self):
        return torch.cat([part for parts in self._logits for part in parts])
