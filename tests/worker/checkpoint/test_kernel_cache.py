"""Workers share compiled kernels through one folder, whatever becomes of its files."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from pdserve_api.locations import KERNELS_VARIABLE
from pdserve_worker.checkpoint.kernel_cache import SharedKernels

# Each `start` is a new pod: Triton's own compiler, with an empty cache of its own.
_PODS = """
import os, pathlib, shutil, tempfile
from pdserve_worker.checkpoint.compiler import hash_compiler_meanwhile, share_kernels
share_kernels()
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
hash_compiler_meanwhile()

@triton.jit
def one(out):
    tl.store(out, 1.0)

def start(folder=None):
    os.environ["TRITON_CACHE_DIR"] = folder or tempfile.mkdtemp(dir=".")
    triton.knobs.compilation.listener = lambda cache_hit, **_: print("found" if cache_hit else "compiled")
    return triton.compile(triton.compiler.ASTSource(one, {"out": "*fp32"}), GPUTarget("cuda", 90, 32)).kernel

first = start()
assert start() == first
[binary] = (each for each in pathlib.Path("shared").iterdir() if each.read_bytes().endswith(first))
binary.write_bytes(binary.read_bytes()[:100])
assert start() == start() == first
shutil.rmtree("shared")
assert start() == first
del os.environ["TRITON_CACHE_MANAGER"]  # a process that shares nothing, on the same disk
assert start(os.environ["TRITON_CACHE_DIR"]) == first
"""


def test_triton_compiles_a_kernel_only_if_the_folder_lacks_it_whole(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "pods.py").write_text(_PODS)
    environment = os.environ | {KERNELS_VARIABLE: str(tmp_path / "shared"), "TRITON_INTERPRET": "0"}
    ran = subprocess.run([sys.executable, "pods.py"], cwd=tmp_path, env=environment, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    assert ran.stdout.split() == [b"compiled", b"found", b"compiled", b"found", b"compiled", b"compiled"]
    assert ran.stderr.count(b"cannot be kept in model.cache") == 1


def test_readers_among_many_writers_always_get_a_whole_file(tmp_path, monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, str(tmp_path))
    versions = [bytes([number]) * 100_000 * number for number in range(1, 9)]

    def write_and_read(data):
        for _ in range(20):
            SharedKernels("key").put("kernel", data)
            assert SharedKernels("key").get(["kernel"])["kernel"] in versions

    with ThreadPoolExecutor(len(versions)) as threads:
        list(threads.map(write_and_read, versions))
    assert len(list(tmp_path.iterdir())) == 1 and not SharedKernels("other").get(["kernel"])
