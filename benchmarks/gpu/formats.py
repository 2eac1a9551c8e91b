"""`python -m benchmarks.gpu.formats`: steps of Llama-3.1-8B's shapes in FP8 and INT4, against bfloat16.

Steps do not overlap here, so each time includes the host's share, which is the same in every format.
"""

import argparse
import gc
import timeit
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.drawn import DrawnCheckpoint
from benchmarks.gpu.rig import Rig
from benchmarks.gpu.rows import SERVED_MODEL, as_steps, served_rows
from benchmarks.gpu.shapes import INT4, real_config
from pdserve_tools.tiny import tiny_config
from pdserve_worker.models.layers.weights import Fp8

_DECODE_RUNS, _PREFILL_RUNS = 12, 3
_TINY_OUTPUT, _TINY_CONTEXT = 8, 384


class Variant(NamedTuple):
    rows: tuple[str, ...]
    fp8: Fp8 = Fp8()
    config: dict[str, Any] | None = None
    skips: bool = True


VARIANTS = {
    "bfloat16": Variant(("decode-1", "decode-32", "decode-long", "prefill-1k", "prefill-8k")),
    "no-skipping": Variant(("prefill-1k", "prefill-8k"), skips=False),
    "fp8-cache": Variant(("decode-long", "prefill-8k"), Fp8(cache=True)),
    "fp8": Variant(("decode-1", "decode-32", "prefill-8k"), Fp8(weights=True)),
    "int4": Variant(("decode-1", "decode-32", "prefill-8k"), config=INT4),
    "fp8-both": Variant(("prefill-1k", "throughput"), Fp8(weights=True, cache=True)),
}


def measure(variant: Variant, config: dict[str, Any], *, tiny: bool) -> Iterator[tuple[str, float]]:
    """Yields each row's least seconds for a step."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    rows = {
        name: as_steps(replace(row, output=min(row.output, _TINY_OUTPUT)) if tiny else row)
        for name, row in served_rows(variant.rows, tiny=tiny).items()
    }
    rows = {name: replace(row, skips=variant.skips) for name, row in rows.items()}
    checkpoint = DrawnCheckpoint(config | (variant.config or {}), device, lambda *_: None)
    rig = Rig(checkpoint, device, rows.values(), variant.fp8)
    for name, row in rows.items():
        runs = _PREFILL_RUNS if row.prompt else _DECODE_RUNS
        yield name, min(timeit.repeat(rig.prepare(row, same_context=True), number=1, repeat=runs))


def throughput(prefill: float, step: float, *, tiny: bool) -> float:
    """Output tokens a second, if each prompt takes `prefill` and a token for every stream `step`."""
    row = served_rows(["throughput"], tiny=tiny)["throughput"]
    return row.streams * row.output / (row.streams * prefill + row.output * step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument(
        "--tiny", action="store_true", help="use a tiny model and loads, to try the benchmark"
    )
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --tiny tries the benchmark on a CPU")
    torch.set_num_threads(1)  # as in a worker
    config = (
        tiny_config("llama", max_position_embeddings=_TINY_CONTEXT)
        if options.tiny
        else real_config(SERVED_MODEL) | {"num_hidden_layers": options.layers}
    )
    times: dict[str, dict[str, float]] = {}
    for label in options.variants:
        own = times.setdefault(label, {})
        for name, seconds in measure(VARIANTS[label], config, tiny=options.tiny):
            plain, own[name] = times.get("bfloat16", {}).get(name), seconds
            ratio = f", {plain / seconds:.2f} times as fast as bfloat16" if plain else ""
            print(f"{name}, {label}: {seconds * 1e3:.2f} ms{ratio}", flush=True)
        if "throughput" in own:
            rate = throughput(own["prefill-1k"], own["throughput"], tiny=options.tiny)
            print(
                f"throughput, {label}: {rate:,.0f} output tokens/s, derived from those two steps", flush=True
            )
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
