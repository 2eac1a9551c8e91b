"""`python -m benchmarks.host_time`: what the host spends on a step of 256 streams, in all of its threads.

A decode worker's real service, scheduler, step loop, codec, grammars and metrics run in this process. The
device is simulated: it takes a fixed time for each step, and samples known JSON texts. So the times leave out
the ten or so calls into CUDA that a step makes.
"""

import argparse
import asyncio
import dataclasses
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import uvloop
from llguidance import LLMatcher
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.schemas import SCHEMAS, WORDS, nested_schema
from benchmarks.step_costs import InstantFiller, run_until
from pdserve_api import wire
from pdserve_api.hub import fetch_checkpoint
from pdserve_api.launch import Listener, WorkerLaunch
from pdserve_api.layout import GPU_PAGE_SIZE
from pdserve_kernels.interface.requests import VOID, Entry
from pdserve_tools.tiny import write_tiny
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files
from pdserve_worker.engine.batch_limits import turn_tokens
from pdserve_worker.engine.load import load_worker
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks.rank_group import RankGroup
from pdserve_worker.runner.copies import uploaded
from pdserve_worker.runner.grammar import Grammars
from pdserve_worker.runner.sampler import StepMasks
from pdserve_worker.runner.work import Work
from pdserve_worker.sequence import Sequence
from pdserve_worker.serving.decode import DecodeService
from pdserve_worker.serving.metrics import Metrics
from pdserve_worker.serving.step_loop import StepLoop
from pdserve_worker.system.heap import freeze_and_trim

_STREAMS, _CONTEXT = 256, 33_000
_WARM_STEPS, _STEPS = 60, 200
_DEVICE_SECONDS, _SAMPLER_SHARE = 0.013, 0.04


class Row(NamedTuple):
    name: str
    context: int
    penalty: float = 1.0
    constrained: int = 0  # streams that have one of the schemas


_ROWS = [
    Row("plain", 1000),
    Row("plain", 8000),
    Row("plain", 32_000),
    Row("all penalised", 1000, penalty=1.1),
    Row("32 with schemas", 1000, constrained=32),
    Row("all with schemas", 1000, constrained=_STREAMS),
]


class Result(NamedTuple):
    """A step's result, which the simulated device has at a known time."""

    output: bytes
    ready_at: float
    is_pending: bool = True

    def collect(self) -> bytes:
        time.sleep(max(0, self.ready_at - time.monotonic()))
        return self.output


class Device:
    """Stands in for the engine's calls. The stream in each slot samples its own row of `texts`."""

    def __init__(self, texts: NDArray[np.int32]) -> None:
        self._texts = texts
        self._emitted = np.zeros(len(texts), np.int32)
        self._free_at = 0.0

    def launch(self, work: Work, threads: int) -> None:
        entries = uploaded(work.upload, torch.device("cpu")).numpy()[: work.sequences * len(Entry)]
        self._slots = entries[Entry.SLOT :: len(Entry)]
        self._queue(1 - _SAMPLER_SHARE)

    def finish(self, masks: StepMasks | None = None) -> Result:
        kept = np.ones_like(self._slots)
        if masks is not None:
            uploaded(masks.bits, torch.device("cpu"))
            kept[np.frombuffer(masks.rows, np.int32) == VOID] = 0
        tokens = self._texts[self._slots, self._emitted[self._slots]]
        self._emitted[self._slots] += kept
        return Result(kept.tobytes() + tokens.tobytes(), self._queue(_SAMPLER_SHARE))

    def _queue(self, share: float) -> float:
        self._free_at = max(self._free_at, time.monotonic()) + share * _DEVICE_SECONDS
        return self._free_at


class Router:
    """Notes the clocks and the tokens at each step's outputs."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, float, int]] = []
        self.done = asyncio.Event()

    def send(self, message: msgspec.Struct) -> None:
        assert isinstance(message, wire.Outputs), message
        msgspec.msgpack.encode(message)
        if message.items[0].fill is None:
            self.marks.append((time.process_time(), time.monotonic(), len(message.items)))
        if len(self.marks) == _WARM_STEPS + _STEPS:
            self.done.set()


def _schema_and_text(number: int, rng: random.Random) -> tuple[dict[str, Any], str]:
    """Returns a nested schema with its own keys, and a long document that it allows."""

    values = [
        {
            f"name_{number}": " ".join(rng.choices(WORDS, k=5)),
            "place": {"city": rng.choice(WORDS), "floor": rng.randrange(999), "kind": WORDS[1]},
            "done": True,
        }
        for _ in range(20)
    ]
    return nested_schema(number), json.dumps({f"items_{number}": values})


async def _measure(worker: Worker, tokenizer: Tokenizer, row: Row) -> None:
    rng, length = random.Random(0), _WARM_STEPS + _STEPS + 20
    documents = [_schema_and_text(index % SCHEMAS, rng) for index in range(_STREAMS)]
    texts = [tokenizer.encode(text, add_special_tokens=False).ids[:length] for _, text in documents]
    device = Device(by_slot := np.zeros((_STREAMS, length), np.int32))
    worker.engine.launch, worker.engine.finish = device.launch, device.finish  # type: ignore[method-assign, assignment]

    class Filler(InstantFiller):
        def start(self, sequence: Sequence, prefill_url: str) -> None:
            by_slot[sequence.slot] = texts[int(sequence.request.id)]
            self._listener.filled(sequence, None, wire.FillReport())

    loop, router = StepLoop(worker, RankGroup(worker, None, ())), Router()
    service, prompt = DecodeService(worker, Metrics(0), loop.wake, Filler), [5] * row.context
    for number, ((schema, _), text) in enumerate(zip(documents, texts, strict=True)):
        request = wire.Request(
            id=str(number),
            arrived=number,
            model=worker.info.compatibility.model,
            prompt=prompt,
            emitted=[text.pop(0)],
            max_tokens=length - 1,
            sampling=wire.Sampling(seed=number, repetition_penalty=row.penalty),
            grammar=LLMatcher.grammar_from_json_schema(schema) if number < row.constrained else None,
        )
        text.append(0)
        service.generate(router, wire.Generate.of(number, request, None))
    while service.scheduler.running < _STREAMS:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await run_until(router.done, loop, service, router)
    first, *later = router.marks[_WARM_STEPS - 1 : _WARM_STEPS + _STEPS]
    host, wall = ((later[-1][clock] - first[clock]) / _STEPS for clock in (0, 1))
    served = sum(mark[2] for mark in later) / (_STEPS * _STREAMS)
    print(f"{row.name:17} {row.context:8} {1e3 * host:9.2f} {wall / _DEVICE_SECONDS:22.2f} {served:15.1%}")


def _worker(files: wire.TokenizerFiles, vocab_size: int) -> Worker:
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(
            "llama",
            Path(folder),
            draft=False,
            vocab_size=vocab_size,
            num_hidden_layers=1,
            max_position_embeddings=_CONTEXT,
        )
        launch = WorkerLaunch(
            listener=Listener(port=0),
            role="decode",
            model=folder,
            architecture="llama",
            device="cpu",
            page_size=GPU_PAGE_SIZE,
            kv_cache_tokens=_STREAMS * _CONTEXT,  # never touched
            prefix_cache=False,
            pad_batches=True,
        )
        worker = load_worker(launch)
    worker.engine.grammars = Grammars(files)
    tokens = turn_tokens(worker.pool.layout, worker.pool.tokens, 0, on_gpu=True)
    return dataclasses.replace(worker, limits=worker.limits._replace(turn_tokens=tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokenizer", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's URI"
    )
    parser.add_argument("--rows", default="", help="only those whose name has this")
    arguments = parser.parse_args()
    files = read_tokenizer_files(fetch_checkpoint(arguments.tokenizer))
    tokenizer = Tokenizer.from_str(files.tokenizer_json)
    worker = _worker(files, tokenizer.get_vocab_size())
    freeze_and_trim()
    print("256 streams        context  host, ms  step to the device's  streams served")
    for row in _ROWS:
        if arguments.rows in row.name:
            uvloop.run(_measure(worker, tokenizer, row))


if __name__ == "__main__":
    main()
