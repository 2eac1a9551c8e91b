"""Checks that a tiny random model and its draft give the same tokens eagerly and by replay."""

import tempfile
from pathlib import Path

import msgspec
import torch

from pdserve_api.families import built_in_draft
from pdserve_api.launch import Listener, Speculation, WorkerLaunch
from pdserve_api.wire import Request, Sampling
from pdserve_tools.selftest.checks import Finding
from pdserve_tools.tiny import DRAFT_FOLDER, tiny_config, write_tiny
from pdserve_worker.engine.load import load_worker
from pdserve_worker.engine.worker import Worker
from pdserve_worker.sequence import Chunk, Sequence, Step

_CONTEXT = 128
_REQUESTS = 5  # no bucket has that size, so a GPU pads the batch


def check_model(device: torch.device, architecture: str) -> Finding:
    """In float32, where the two orders of summation are too close to change a token."""
    with tempfile.TemporaryDirectory(prefix="pdserve-selftest-") as folder:
        draft = write_tiny(architecture, Path(folder)) / DRAFT_FOLDER
        speculation = Speculation(method="dspark", draft=str(draft))
        if built_in := built_in_draft(tiny_config(architecture)):
            speculation = Speculation(method=built_in[0], block_size=built_in[1])
        launch = WorkerLaunch(
            listener=Listener(port=0),
            role="colocated",
            model=folder,
            architecture=architecture,
            dtype="float32",
            device="cuda" if device.type == "cuda" else "cpu",
            max_context=_CONTEXT,
            kv_cache_tokens=_REQUESTS * _CONTEXT,
            max_batch_tokens=48,
            speculation=speculation,
        )
        eager = _generate(load_worker(msgspec.structs.replace(launch, replay=False)))
        replayed = _generate(load_worker(launch))
    if replayed != eager:
        return Finding(False, f"a tiny {architecture} gives other tokens or drafts by replay than eagerly")
    tokens = sum(map(len, eager))
    return Finding(
        True, f"{tokens} tokens of a tiny {architecture}, {tokens - len(eager)} drafted: replay equals eager"
    )


def _generate(worker: Worker) -> list[list[int]]:
    """The tokens of each step and sequence. Sequences end one by one, so several graphs take turns."""
    running, outputs = [], []
    for index in range(_REQUESTS):
        request = Request(
            id=str(index),
            arrived=index,
            model=worker.info.compatibility.model,
            prompt=list(range(10, 13 + 7 * index)),
            max_tokens=6 + 2 * index,
            # Hot enough that the shared noise makes a random draft agree with its target at times.
            sampling=Sampling(seed=index, temperature=index, top_k=100 * (index % 2), top_p=0.95),
        )
        running.append(sequence := Sequence(request))
        worker.allocators[0].reserve(sequence, worker.pool.layout.pages_for(_CONTEXT))
        (first,) = worker.engine.step(Step(chunks=[Chunk(sequence, 0, len(request.prompt))]), 1).first_tokens
        assert first is not None
        outputs.append([first.token])
        sequence.tokens += outputs[-1]
    while running:
        for sequence, decoded in zip(running, worker.engine.step(Step(running), 1).decoded, strict=True):
            outputs.append([sample.token for sample in decoded.samples])
            sequence.tokens += outputs[-1]
        running = [sequence for sequence in running if sequence.remaining > 0]
    return outputs
