import platform
import subprocess
from pathlib import Path

import pytest
import torch

from pdserve_kernels import cpu
from pdserve_kernels.cpu import Library, NativeOps
from pdserve_kernels.select import load_ops

EMULATED = "emulated-avx512"


def pytest_generate_tests(metafunc):
    """Loads the C library only for the tests that take it, so that the GPU's tests need no compiler."""
    for name, others in {"isa": [], "implementation": ["reference"]}.items():
        if name in metafunc.fixturenames:
            emulated = [EMULATED] if platform.machine() == "x86_64" else []
            metafunc.parametrize(name, [*others, *Library().supported_isas, *emulated])


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    folder = Path(cpu.__file__).with_name("csrc")
    sources = [path for path in folder.glob("*.c") if not path.name.startswith("isa_")]
    sources.append(Path(__file__).with_name("emulated_avx512.c"))
    library = tmp_path_factory.mktemp("kernels") / "emulated.so"
    flags = ["-std=c11", "-O0", "-ffp-contract=off", "-Wno-psabi", "-shared", "-fPIC", "-pthread"]
    only_avx512 = [f"-D{isa}_kernels=avx512_bf16_kernels" for isa in ("avx512", "avx2", "portable")]
    subprocess.run(["cc", *flags, *only_avx512, "-I", folder, *sources, "-lm", "-o", library], check=True)
    return library


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
def dtype(request):
    return request.param


@pytest.fixture
def make_ops(request):
    def make(name, dtype):
        if name == "reference":
            return load_ops(name, torch.device("cpu"), dtype)
        if name == EMULATED:
            ops = NativeOps(Library("avx512_bf16", request.getfixturevalue("emulated_library")), dtype)
        else:
            ops = NativeOps(Library(name), dtype)
        ops.set_threads(2)
        return ops

    return make


@pytest.fixture
def reference(make_ops, dtype):
    return make_ops("reference", dtype)


@pytest.fixture
def native(make_ops, isa, dtype):
    return make_ops(isa, dtype)


@pytest.fixture
def ops(make_ops, implementation, dtype):
    return make_ops(implementation, dtype)


@pytest.fixture
def sampler(make_ops, implementation):
    """For ops that take no weights."""
    return make_ops(implementation, torch.float32)
