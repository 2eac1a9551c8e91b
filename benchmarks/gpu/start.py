"""Times the starts of a colocated worker that, like a new pod, has only the model cache's kernels."""

import argparse
import os
import re
import tempfile
from pathlib import Path

from benchmarks.gpu.serving import Setting, Up
from benchmarks.servers import running
from pdserve_api.locations import KERNELS_VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.gpu.start", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the folder of a Llama")
    parser.add_argument("kernels", type=Path, help="the folder that stands for the model cache")
    parser.add_argument("--starts", type=int, default=2, help="the first is cold if that folder is empty")
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    options = parser.parse_args()
    options.kernels.mkdir(parents=True, exist_ok=True)
    setting = Setting("the worker", ("rollout.drainSeconds=0", *options.set))
    for _ in range(options.starts):
        before = set(options.kernels.iterdir())
        with tempfile.TemporaryDirectory() as scratch:
            os.environ |= {KERNELS_VARIABLE: str(options.kernels.absolute()), "TRITON_CACHE_DIR": scratch}
            with running(Up(setting, options.checkpoint.absolute(), Path(scratch))) as server:
                [phases] = re.findall(r"started in .*", server.log.read_text(errors="replace"))
                added = len(set(options.kernels.iterdir()) - before)
                print(f"`up` served after {server.start_seconds:.1f} s, and compiled {added} new files")
                print(f"  the worker {phases}", flush=True)


if __name__ == "__main__":
    main()
