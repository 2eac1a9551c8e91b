"""What a config's `quantization_config` may say."""

import pytest

from pdserve_api.errors import UserError
from pdserve_api.quantisation import read_quantisation


def compressed(layout="pack-quantized", weights=None, **others):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | (weights or {})}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
    } | others


def read(section):
    return read_quantisation({"quantization_config": section}, "the model")


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "with 'bitsandbytes', which is not supported; these"),
        ({"bits": 4}, "missing required field `quant_method`"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point"),
        ({"quant_method": "gptq", "bits": 3}, "bits"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size is 0"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*": {"bits": 2}}}, "bits"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "weights is dense"),
        (compressed(weights={"num_bits": 2}), "num_bits"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(ignore=["re:a"] * 257), "256 regular expressions"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name_with_those_that_work(section, cause):
    with pytest.raises(UserError, match=f"the model is quantised.*{cause}") as refusal:
        read(section)
    assert all(name in str(refusal.value) for name in ("fp8", "compressed-tensors", "awq", "gptq", "NVFP4"))


def test_names_match_whole_parts_and_no_expression_backtracks():
    quantisation = read(compressed(ignore=["layers.1.mlp.gate", r"re:.*\.o_proj$", "re:(a+)+$"]))
    modules = ["model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj", "attn.o_proj", "a" * 100 + "b"]
    assert [bool(quantisation.likely(each, is_expert=False)) for each in modules] == [
        False,
        True,
        False,
        True,
    ]


def test_modelopt_is_known_by_its_algorithm_where_it_names_no_method():
    section = {"quant_algo": "FP8", "ignore": ["lm_head"], "producer": {"name": "modelopt"}}
    assert read(section)[:2] == read(section | {"quant_method": "modelopt"})[:2]
    assert read(section).likely("mlp.up_proj", is_expert=False).element == "e4m3"
