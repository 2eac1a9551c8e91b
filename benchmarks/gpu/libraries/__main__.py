"""Times our hot kernels beside each library that can be imported, and says whose bits follow the batch."""

import argparse
import concurrent.futures
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import numpy as np
import torch

from benchmarks.gpu.libraries import timing
from benchmarks.gpu.libraries.problem import OWN, Size
from benchmarks.gpu.libraries.timing import Timed
from benchmarks.gpu.process import Process

_MOST_DIFFERENCE = 0.15  # FP8 inputs and near ties explain less, and a wrong call gives about 1
_ERROR_WIDTH = 300


def table(name: str, sizes: tuple[Size, ...], results: Mapping[str, list[Timed] | str]) -> Iterator[str]:
    """Markdown, with a line for each kernel. One that gave no times has the reason."""
    yield f"| {name} | {' | '.join(map(str, sizes))} | same bits | difference |"
    yield "|---" * (len(sizes) + 3) + "|"
    own = results[OWN]
    for library, found in results.items():
        if isinstance(found, str):
            yield f"| {library} | {found} |"
            continue
        cells, difference = [f"{each.microseconds:,.1f}" for each in found], ""
        if library != OWN and not isinstance(own, str):
            pairs = list(zip(found, own, strict=True))
            worst = np.max([np.linalg.norm(a.probe - b.probe) / np.linalg.norm(b.probe) for a, b in pairs])
            difference = f"{worst:.1e}" + ("" if worst <= _MOST_DIFFERENCE else ": not the same work")
            cells = [f"{a.microseconds:,.1f} ({a.microseconds / b.microseconds:.2f})" for a, b in pairs]
        is_same = len({each.probe.tobytes() for each in found}) == 1
        yield f"| {library} | {' | '.join(cells)} | {'yes' if is_same else 'no'} | {difference} |"


def _measured(process: Process, preparing: concurrent.futures.Future[None]) -> list[Timed] | str:
    try:
        preparing.result()
        return process.call(timing.measure)
    except ModuleNotFoundError as error:
        return f"not installed: {error.name}"
    except Exception as error:
        return " ".join(f"failed: {type(error).__name__}: {error}".split())[:_ERROR_WIDTH]
    finally:
        process.close()


def main() -> int:
    parser = argparse.ArgumentParser("benchmarks.gpu.libraries", description=__doc__)
    add, names = parser.add_argument, list(timing.problems(tiny=True))
    add("--problems", nargs="+", choices=names, default=names)
    add("--without", nargs="+", default=[], metavar="LIBRARY", help="leave out those whose names start so")
    add("--compile-seconds", type=float, default=400, help="how long to wait for the compilers")
    add("--compile-only", action="store_true", help="only fill the libraries' caches")
    add("--tiny", action="store_true", help="use tiny sizes, to try the benchmark itself")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --tiny tries the benchmark on a CPU")
    problems, has_failed = timing.problems(tiny=options.tiny), False
    with ExitStack() as stack:
        jobs: dict[str, dict[str, tuple[Process, concurrent.futures.Future[None]]]] = {}
        for name in options.problems:
            for library in problems[name].kernels:
                if library == OWN or not library.startswith(tuple(options.without)):
                    stack.callback((process := Process(timing.__name__)).close)
                    preparing = process.submit(timing.prepare, name, library, tiny=options.tiny)
                    jobs.setdefault(name, {})[library] = process, preparing
        every = [job for by_library in jobs.values() for job in by_library.values()]
        concurrent.futures.wait([preparing for _, preparing in every], options.compile_seconds)
        if options.compile_only:
            return 0
        late = {preparing for _, preparing in every if not preparing.done()}
        for process, preparing in every:
            if preparing in late:  # it must not use the card while others are timed
                process.close()
        print("Microseconds by the batch's rows, and in brackets divided by ours.")
        for name, by_library in jobs.items():
            results = {
                library: "not compiled in time" if preparing in late else _measured(process, preparing)
                for library, (process, preparing) in by_library.items()
            }
            print("", *table(name, problems[name].sizes, results), sep="\n", flush=True)
            has_failed |= any(str(each).startswith("failed") for each in results.values())
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
