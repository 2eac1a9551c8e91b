"""Workers share compiled kernels through one folder, whatever becomes of its files."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec._core
import pytest
import torch
from triton.runtime.cache import get_cache_manager

from pdserve_api.locations import KERNELS_VARIABLE
from pdserve_kernels.cuda.triton.disk_cache import WholeFiles, blame_a_full_disk
from pdserve_kernels.select import KernelError, load_ops
from pdserve_worker.checkpoint.kernel_cache import SharedKernels

# Each `start` is a new pod: Triton's own compiler, with an empty cache of its own.
_PODS = """
import os, pathlib, shutil, tempfile, unittest
from unittest import mock
from pdserve_worker.checkpoint.compiler import hash_compiler_meanwhile, share_kernels
share_kernels()
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from pdserve_kernels.cuda.triton.disk_cache import KernelError, guard_cache
hash_compiler_meanwhile()
guard_cache()
raises = unittest.TestCase().assertRaisesRegex

@triton.jit
def one(out):
    tl.store(out, 1.0)

def start(folder=None):
    os.environ["TRITON_CACHE_DIR"] = folder or tempfile.mkdtemp(dir=".")
    triton.knobs.compilation.listener = lambda cache_hit, **_: print("found" if cache_hit else "compiled")
    return triton.compile(triton.compiler.ASTSource(one, {"out": "*fp32"}), GPUTarget("cuda", 90, 32)).kernel

def fails_on_a_full_disk(folder=None):
    # There ptxas cuts its output short, and reports success.
    with mock.patch.object(CUDABackend, "make_cubin", lambda *_: first[:-1]), raises(KernelError, "is full"):
        start(folder)

first = start()
assert start() == first
[binary] = (each for each in pathlib.Path("shared").iterdir() if each.read_bytes().endswith(first))
binary.write_bytes(binary.read_bytes()[:100])
fails_on_a_full_disk()
assert binary.stat().st_size == 100
assert start() == start() == first
shutil.rmtree("shared")
assert start() == first
del os.environ["TRITON_CACHE_MANAGER"]  # a process that shares nothing, on the same disk
own = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
assert start(str(own)) == first

print("alone")
guard_cache()
assert start(str(own)) == first
[binary] = own.glob("*/one.cubin")
binary.write_bytes(b"")
fails_on_a_full_disk(str(own))
assert start(str(own)) == first == binary.read_bytes()
for name in ("one.json", "__grp__one.json"):
    binary.with_name(name).write_text("")
    assert start(str(own)) == first
binary.unlink()
assert start(str(own)) == start(str(own)) == first
"""


def test_triton_compiles_a_kernel_only_if_the_folder_lacks_it_whole(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "pods.py").write_text(_PODS)
    environment = os.environ | {KERNELS_VARIABLE: str(tmp_path / "shared"), "TRITON_INTERPRET": "0"}
    ran = subprocess.run([sys.executable, "pods.py"], cwd=tmp_path, env=environment, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    shared, alone = (part.split() for part in ran.stdout.decode().split("alone"))
    assert shared == ["compiled", "found", "compiled", "found", "compiled", "compiled"]
    assert alone == ["found", "compiled", "compiled", "compiled", "compiled", "found"]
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


def test_the_kernels_never_get_a_cut_launcher_from_tritons_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    load_ops("triton", torch.device("meta"), torch.bfloat16)
    cache, library = get_cache_manager("ab"), Path(msgspec._core.__file__).read_bytes()
    assert isinstance(cache, WholeFiles)
    path = cache.put(library, "launcher.so")
    assert cache.get_file("launcher.so") == path
    for damaged in (b"", library[:4096], bytes(len(library))):
        Path(path).write_bytes(damaged)
        assert cache.get_file("launcher.so") is None


def test_a_compilers_failure_is_put_down_to_the_disk_only_if_that_is_full(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "not yet"))
    error, usage = OSError(errno.ENOSPC, "No space left on device"), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**30))
    blame_a_full_disk(error)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=4096))
    with pytest.raises(KernelError, match=r"disk that holds .*/not yet is full .*No space left"):
        blame_a_full_disk(error)
