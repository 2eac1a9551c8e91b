import functools

import pytest

from pdserve_tools.tiny import write_tiny

FAMILIES = (
    *("qwen3_moe", "qwen3_5", "qwen3_5_moe", "gpt_oss", "gemma3", "gemma3_text", "gemma4", "mistral"),
    *("glm4_moe", "minimax_m2", "deepseek_v32", "kimi_k2", "granitemoe"),
)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a family's checkpoint as `init --tiny` writes it, or else in float32."""

    @functools.cache
    def write(family, quantised=True):
        return write_tiny(family, tmp_path_factory.mktemp(family), quantised=quantised)

    return write
