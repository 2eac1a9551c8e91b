"""Quantised checkpoints load packed, and whatever is wrong with one is named."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from pdserve_api.errors import UserError
from pdserve_api.families import built_in_draft
from pdserve_api.launch import Speculation
from pdserve_api.rules.unsupported import ARCHITECTURES
from pdserve_kernels.reference import ReferenceOps
from pdserve_tools.tiny import write_tiny
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.assemble import assemble_draft, assemble_target
from pdserve_worker.models.layers.weights import Weights

CPU = torch.device("cpu")
DEEPSEEK = ("deepseek_v4", "deepseek_v41")
QUERY, EXPERT, TABLE = "layers.0.attn.wq_a", "layers.0.ffn.experts.3.w1", "layers.1.engram.embed"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return {name: write_tiny(name, tmp_path_factory.mktemp(name)) for name in ARCHITECTURES}


def load(checkpoint):
    standalone = checkpoint.folder / "draft"
    target = assemble_target(checkpoint, CPU, "bfloat16")
    method, _ = built_in_draft(checkpoint.config) or ("dspark", None)
    assemble_draft(
        target, Speculation(method=method), Checkpoint(standalone) if standalone.exists() else None
    )


def weights_of(folder):
    return Weights(Checkpoint(folder), ReferenceOps(CPU, torch.bfloat16), "bfloat16")


def changed(source, folder, change, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def by_transformers(tensors, module):
    return Fp8Dequantize(None)._dequantize_one(
        tensors[f"{module}.weight"], tensors[f"{module}.scale"], torch.float32
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_family_has_a_tiny_checkpoint_that_loads(tiny, architecture, tmp_path):
    load(Checkpoint(tiny[architecture]))
    fingerprints = [
        Checkpoint(write_tiny(architecture, tmp_path / str(seed), seed=seed)).fingerprint() for seed in (0, 1)
    ]
    assert Checkpoint(tiny[architecture]).fingerprint() == fingerprints[0] != fingerprints[1]


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "mistral"])
def test_transformers_finds_every_tensor_of_a_dense_family(tiny, architecture):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, report = AutoModelForCausalLM.from_pretrained(tiny[architecture], output_loading_info=True)
    assert not any(report.values())
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = AutoTokenizer.from_pretrained(tiny[architecture]).apply_chat_template(chat, return_tensors="pt")
    assert 0.7 < model(prompt["input_ids"]).logits.std() < 1.4


def test_tiny_deepseek_checkpoints_have_the_published_dtypes(tiny):
    v4, v41 = (load_file(tiny[name] / "model.safetensors") for name in DEEPSEEK)
    for tensors in (v4, v41):
        assert [
            tensors[f"{module}.weight"].dtype for module in (QUERY, EXPERT, "embed", "layers.0.ffn.gate")
        ] == [*(torch.float8_e4m3fn, torch.int8, torch.bfloat16, torch.bfloat16)]
        assert {tensor.dtype for name, tensor in tensors.items() if name.endswith(".scale")} == {
            torch.float8_e8m0fnu
        }
        assert not [name for name, tensor in tensors.items() if not tensor.view(torch.uint8).any()]
    assert v41[f"{TABLE}.scale"].shape == (660, 1)
    assert v4["layers.0.ffn.gate.tid2eid"].diff().ne(0).all()


def test_weights_stay_packed_and_mean_what_transformers_says(tiny):
    tensors, weights = load_file(tiny["deepseek_v41"] / "model.safetensors"), weights_of(tiny["deepseek_v41"])
    query, experts = weights.stored(QUERY, 32, 64), weights.experts("layers.0.ffn.experts.{}.w1", 8, 32, 64)
    assert (query.nbytes, experts.nbytes) == (32 * 64 + 2, 8 * 32 * (32 + 2))
    assert torch.equal(query.dequantise(), by_transformers(tensors, QUERY))
    expected = [by_transformers(tensors, f"layers.0.ffn.experts.{expert}.w1") for expert in range(8)]
    assert torch.equal(experts.dequantise(), torch.stack(expected))


def test_a_host_table_is_in_writable_shared_memory(tiny):
    file = tiny["deepseek_v41"] / "model.safetensors"
    table = weights_of(file.parent).host_table(TABLE, 660, 32)
    rows = torch.tensor([659, 0, 5, 5])
    assert torch.equal(table.matrix[rows].dequantise(), by_transformers(load_file(file), TABLE)[rows])
    for part in (table.matrix.values, table.matrix.scales):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= part.data_ptr() < end:
                break
        assert line.split()[1] == "rw-s" and "memfd:" in line


def test_a_huge_tensor_is_sliced_without_being_read(tmp_path):
    rows, width = 2**18, 256
    header = json.dumps(
        {"table": {"dtype": "BF16", "shape": [rows, width], "data_offsets": [0, 2 * rows * width]}}
    )
    (tmp_path / "config.json").write_text("{}")
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write((256).to_bytes(8, "little") + header.ljust(256).encode())
        file.seek(2 * rows * width - 2, 1)
        file.write(bytes(torch.tensor([2.0]).bfloat16().view(torch.uint8).tolist()))

    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    before = bytes_read()
    checkpoint = Checkpoint(tmp_path)
    corner = checkpoint.weight("table", rows, width, part=(range(rows - 2, rows), range(254, 256)))
    assert corner.tolist() == [[0, 0], [0, 2]]
    assert bytes_read() - before < 2**20
    checkpoint.fingerprint()  # ends the thread that is hashing the file


def test_conversions_load_by_their_dtypes(tiny, tmp_path):
    """Tensors in bfloat16, and FP8 experts with float32 scales under transformers' name."""
    source = load_file(tiny["deepseek_v4"] / "model.safetensors")

    def convert(tensors):
        tensors[f"{QUERY}.weight"] = by_transformers(source, QUERY).bfloat16()
        for expert in range(8):
            module = f"layers.0.ffn.experts.{expert}.w1"
            tensors[f"{module}.weight"] = source[f"{QUERY}.weight"].clone()
            tensors[f"{module}.weight_scale_inv"] = source[f"{QUERY}.scale"].float()
            del tensors[f"{module}.scale"]

    weights = weights_of(changed(tiny["deepseek_v4"], tmp_path, convert))
    assert torch.equal(weights.stored(QUERY, 32, 64).values.float(), by_transformers(source, QUERY))
    experts = weights.experts("layers.0.ffn.experts.{}.w1", 8, 32, 64)
    assert torch.equal(experts[7].dequantise(), by_transformers(source, QUERY))


@pytest.mark.parametrize("architecture", DEEPSEEK)
def test_any_missing_or_misshapen_tensor_is_named(tiny, architecture, tmp_path):
    """One tensor of each kind, the draft's included: names that differ only in numbers count once."""
    tensors = load_file(tiny[architecture] / "model.safetensors")
    longer = {name: torch.cat([tensor, tensor[:1]]) for name, tensor in tensors.items()}
    misshapen = Checkpoint(changed(tiny[architecture], tmp_path, lambda each: each.update(longer)))
    kinds = {name.translate(dict.fromkeys(b"0123456789")): name for name in sorted(tensors, reverse=True)}
    assert len(kinds) > 60
    checkpoint = Checkpoint(tiny[architecture])
    whole, calls = dict(checkpoint._stored), {}

    def recording(method):
        def record(name, *arguments, **options):
            calls[name] = lambda: method(name, *arguments, **options)
            return calls[name]()

        return record

    for method in ("weight", "integers", "packed"):
        setattr(checkpoint, method, recording(getattr(checkpoint, method)))
    load(checkpoint)
    for name in kinds.values():
        request = calls.get(name.rpartition(".")[0]) or calls[name]
        checkpoint._stored = {other: file for other, file in whole.items() if other != name}
        with pytest.raises(UserError, match=f"has no tensor {name}$"):
            request()
        checkpoint._stored = whole | {name: misshapen._stored[name]}
        with pytest.raises(UserError, match=f"tensor {name} in .* has shape .* implies"):
            request()


def fill(name, value, dtype=None):
    def change(tensors):
        tensors[name] = tensors[name].clone()
        tensors[name].view(dtype or tensors[name].dtype).view(-1)[-1] = value

    return change


def recast(name, dtype):
    return lambda tensors: tensors.update({name: torch.zeros(tensors[name].shape, dtype=dtype)})


def unquantise_one_expert(tensors):
    tensors[f"{EXPERT}.weight"] = by_transformers(tensors, EXPERT)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{EXPERT}.scale"), f"no tensor {EXPERT}.scale"),
        (
            lambda tensors: tensors.update({"mtp.0.main_norm.weight": torch.ones(3)}),
            r"main_norm.weight .* \[3\]",
        ),
        (fill("layers.0.ffn.gate.tid2eid", 8), "tid2eid .* from 0 to 7"),
        (fill("layers.0.ffn.gate.tid2eid", -1), "tid2eid .* from 0 to 7"),
        (fill("layers.0.attn.attn_sink", torch.inf), "attn_sink .* NaN or infinity"),
        (fill(f"{QUERY}.weight", 0x7F, torch.uint8), f"{QUERY}.weight .* NaN"),
        (fill(f"{QUERY}.weight", 0xFF, torch.uint8), f"{QUERY}.weight .* NaN"),
        (fill(f"{EXPERT}.scale", 0xFF, torch.uint8), f"{EXPERT}.scale .* NaN"),
        (recast("layers.0.ffn.gate.tid2eid", torch.float32), "tid2eid .* is F32"),
        (recast("embed.weight", torch.float8_e4m3fn), "no tensor embed.scale"),
        (recast(f"{QUERY}.weight", torch.float8_e5m2), f"{QUERY}.weight .* is F8_E5M2"),
        (recast(f"{EXPERT}.scale", torch.float8_e4m3fn), f"{EXPERT}.scale .* is F8_E4M3"),
        (unquantise_one_expert, f"{EXPERT}.weight .* is bfloat16, but the first expert's is e2m1"),
    ],
)
def test_a_damaged_tensor_is_named(tiny, tmp_path, change, cause):
    with pytest.raises(UserError, match=cause):
        load(Checkpoint(changed(tiny["deepseek_v4"], tmp_path, change)))


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        (None, "is F8_E4M3, but config.json has no quantization_config"),
        ({"quant_method": "awq"}, "has no quantization_config for that"),
        ({"quant_method": "fp8", "weight_block_size": [0, 32]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, r"wq_a.scale .* implies \[2, 4\]"),
        ({"quant_method": "fp8", "transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("fp8", "not supported in this form"),
    ],
)
def test_an_unknown_quantisation_is_refused(tiny, tmp_path, section, cause):
    folder = changed(tiny["deepseek_v4"], tmp_path, len, quantization_config=section)
    with pytest.raises(UserError, match=cause):
        load(Checkpoint(folder))
