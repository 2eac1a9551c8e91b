"""The choice of instruction set, against what Linux says of this CPU."""

from pathlib import Path

from pdserve_kernels.cpu import Library

AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512_vnni"}
NEEDS = {
    "avx512_bf16": AVX512 | {"avx512_bf16"},
    "avx512": AVX512,
    "avx2": {"avx2", "fma"},
    "portable": set(),
}


def test_all_that_the_cpu_runs_are_offered_and_the_fastest_is_chosen():
    described = set(Path("/proc/cpuinfo").read_text().split())
    wide = ["avx512", "avx512_bf16"] if "GenuineIntel" in described else ["avx512_bf16", "avx512"]
    expected = [name for name in [*wide, "avx2", "portable"] if NEEDS[name] <= described]
    library = Library()
    assert library.supported_isas == expected
    assert library.isa == expected[0]
