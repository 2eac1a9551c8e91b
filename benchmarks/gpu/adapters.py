"""Times engine steps of Llama-3.1-8B's shapes with LoRA adapters, in turn with the same steps without any."""

import argparse
import json
import random
import statistics
import tempfile
import timeit
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.gpu.drawn import DrawnCheckpoint
from benchmarks.gpu.rows import SERVED_MODEL
from benchmarks.gpu.shapes import real_config
from pdserve_api.adapter_source import DEFAULT_ADAPTER_MIB
from pdserve_api.identity import ModelIdentity
from pdserve_api.layout import GPU_PAGE_SIZE, StateLayout
from pdserve_api.peft import CONFIG_FILE, WEIGHTS_FILE, read_adapter
from pdserve_api.wire import Request, Sampling
from pdserve_kernels.select import load_ops
from pdserve_tools.tiny import tiny_config
from pdserve_worker.cache.pool import Pool
from pdserve_worker.engine.adapter_bank import AdapterBank
from pdserve_worker.engine.engine import Engine
from pdserve_worker.models import load_model
from pdserve_worker.models.layers.stack import Transformer
from pdserve_worker.sequence import Chunk, Sequence, Step

ADAPTERS, RANK, STREAMS = 8, 16, 32
_CONTEXT, _TINY_CONTEXT = 1024, 16
_RUNS = 15
_NOBODY = ModelIdentity(weights="", tokenizer="", dtype="")


class Rig:
    """An engine with a random cache. Its adapters cover every projection, each in memory of its own."""

    def __init__(self, *, tiny: bool) -> None:
        device = torch.device("cpu") if tiny else torch.device("cuda", 0)
        config = tiny_config("llama", draft=False) if tiny else real_config(SERVED_MODEL)
        ops = load_ops(None, device, torch.bfloat16)
        self.context = _TINY_CONTEXT if tiny else _CONTEXT
        model = load_model(
            DrawnCheckpoint(config, device, lambda *_: None), ops, "bfloat16", 2 * self.context
        )
        assert isinstance(model, Transformer)
        layout = StateLayout(page_size=GPU_PAGE_SIZE, components=model.components)
        self._pages, self._vocab_size = layout.pages_for(self.context + 1), model.vocab_size
        pool = Pool(layout, STREAMS * self._pages, device, STREAMS)
        pool.paged.memory.view(torch.bfloat16).normal_()
        self.engine = Engine(model, None, ops, pool, self.context, "padded")
        bank = AdapterBank(model, ops, DEFAULT_ADAPTER_MIB)
        with tempfile.TemporaryDirectory() as folder:
            staged = bank.stage(read_adapter(_write_adapter(Path(folder), model)))
        for slot in range(1, 1 + ADAPTERS):
            bank.place(slot, staged)
            self.engine.codec.adapter_slots[str(slot)] = slot

    def step(self, streams: int, adapters: int, logprobs: int | None = None) -> Step:
        """A decode step, or with no streams the prefill of one prompt. It may run any number of times."""
        sequences = []
        for slot in range(max(1, streams)):
            request = Request(
                id="",
                arrived=0,
                model=_NOBODY,
                adapter=str(1 + slot % adapters) if adapters else "",
                prompt=random.Random(slot).choices(range(self._vocab_size), k=self.context),
                max_tokens=2,
                sampling=Sampling(seed=0, temperature=0),
                logprobs=logprobs,
            )
            sequences.append(sequence := Sequence(request))
            sequence.slot, sequence.pages = slot, list(range(slot * self._pages, (slot + 1) * self._pages))
        return Step(sequences) if streams else Step(chunks=[Chunk(sequences[0], 0, self.context)])

    def milliseconds(self, streams: int, adapters: int) -> tuple[float, float]:
        """Returns the medians without and with adapters. A turn's first run admits its requests."""
        steps = [self.step(streams, count) for count in (0, adapters)]

        def turn(step: Step) -> float:
            return timeit.repeat(lambda: self.engine.step(step, 1), number=1, repeat=2)[1] * 1e3

        plain, adapted = map(statistics.median, zip(*(map(turn, steps) for _ in range(_RUNS)), strict=True))
        return plain, adapted


def _write_adapter(folder: Path, model: Transformer[torch.Tensor]) -> Path:
    tensors = {}
    for layer, matrices in model.adaptable.items():
        for part in (part for matrix in matrices for part in matrix.parts):
            name = f"base_model.model.model.layers.{layer}.{part.name}"
            tensors[f"{name}.lora_A.weight"] = (
                torch.randn(RANK, part.inputs).mul(part.inputs**-0.5).bfloat16()
            )
            tensors[f"{name}.lora_B.weight"] = torch.randn(part.outputs, RANK).mul(0.05).bfloat16()
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.gpu.adapters", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the benchmark itself, on a CPU")
    torch.set_num_threads(1)  # as in a worker
    rig = Rig(tiny=parser.parse_args().tiny)
    print(f"| step | adapters of rank {RANK} | plain, ms | with them, ms | ratio |\n|---|---|---|---|---|")
    for streams, adapters in ((STREAMS, ADAPTERS), (1, 1), (0, 1)):
        plain, adapted = rig.milliseconds(streams, adapters)
        name = f"decode {streams}" if streams else f"prefill {rig.context:,}"
        print(f"| {name} | {adapters} | {plain:.2f} | {adapted:.2f} | {adapted / plain:.3f} |", flush=True)


if __name__ == "__main__":
    main()
