"""Writes tiny random checkpoints, in each family's published names and formats."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save

from pdserve_api.errors import UserError
from pdserve_api.families import MTP_COUNTS, built_in_draft, families_with, traits_of
from pdserve_api.launch import Speculation
from pdserve_tools.tiny.families import FAMILIES, Family, standalone_draft_config
from pdserve_tools.tiny.random_checkpoint import RandomCheckpoint
from pdserve_tools.tiny.towers import TOWERS
from pdserve_worker.engine.assemble import assemble_draft, assemble_target, with_vision

DRAFT_FOLDER = "draft"


def tiny_config(
    architecture: str,
    *,
    quantised: bool = True,
    draft: bool = True,
    method: str | None = None,
    images: bool = False,
    **overrides: Any,
) -> dict[str, Any]:
    """`method` is the draft's, if not the family's usual one. `images` adds the family's tower, if any.

    An override replaces a key of the text model's section, and None removes it.
    """
    config: dict[str, Any] = json.loads(json.dumps(_family(architecture).config))
    if not quantised:
        config["dtype"] = "float32"
        config.pop("quantization_config", None)
        config.get("text_config", config).pop("quantization_config", None)
        config.pop("expert_dtype", None)
    text = config.get("text_config", config)
    if method not in (None, "dspark", "mtp", "eagle3", "dflash"):
        raise UserError(f"a tiny model's draft is dspark, mtp, eagle3 or dflash, not {method!r}")
    if method == "mtp" and not traits_of(architecture).mtp:
        raise UserError(f"{architecture} has no MTP layer; these have: {families_with('mtp')}")
    if (usual := built_in_draft(config)) and (not draft or method not in (None, usual[0])):
        without = {key: None for key in text if key.startswith("dspark_")}
        counts = {key: int(draft and method == "mtp") for key in MTP_COUNTS if key in text}
        overrides = without | counts | overrides
    if images and (tower := TOWERS.get(architecture)):
        config |= tower.keys | {tower.token_key: overrides.get("vocab_size", text["vocab_size"]) - 1}
        text |= tower.text_keys
    for key, value in overrides.items():
        section = config if key in config else text
        section[key] = value
        if value is None:
            del section[key]
    return config


def tiny_files(
    config: dict[str, Any], *, seed: int = 0, draft: bool = True, method: str | None = None
) -> dict[str, bytes]:
    """The contents of a checkpoint's files, by relative path."""
    family, text = _family(config["model_type"]), config.get("text_config", config)
    tower = TOWERS[config["model_type"]] if "vision_config" in config else None
    tokenizer = family.vocabulary.tokenizer(text["vocab_size"], last=tower.markers if tower else ())
    checkpoints = {"": RandomCheckpoint(config, tokenizer, seed)}
    target = with_vision(assemble_target(checkpoints[""], torch.device("cpu"), "float32"), "prefill")
    if draft and (built_in := built_in_draft(config)):
        assemble_draft(target, Speculation(method=built_in[0], block_size=built_in[1]), None)
    elif draft:
        speculation = msgspec.convert({"method": method or "dspark"}, Speculation)
        standalone = RandomCheckpoint(standalone_draft_config(config, speculation.method), None, seed)
        assemble_draft(target, speculation, standalone)
        checkpoints[f"{DRAFT_FOLDER}/"] = standalone
    files = {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": _json(family.vocabulary.settings()),
    }
    if tower and tower.preprocessing:
        files["preprocessor_config.json"] = _json(tower.preprocessing)
    for prefix, checkpoint in checkpoints.items():
        files[f"{prefix}config.json"] = _json(checkpoint.config)
        files[f"{prefix}model.safetensors"] = save(checkpoint.tensors, {"format": "pt"})
    return files


def write_tiny(
    architecture: str,
    folder: Path,
    *,
    seed: int = 0,
    quantised: bool = True,
    draft: bool = True,
    method: str | None = None,
    **overrides: Any,
) -> Path:
    """Without `quantised`, every weight is float32. A draft that is not built in goes to `DRAFT_FOLDER`."""
    config = tiny_config(architecture, quantised=quantised, draft=draft, method=method, **overrides)
    write_new_files(folder, tiny_files(config, seed=seed, draft=draft, method=method))
    return folder


def write_new_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes all or none, and replaces nothing."""
    if taken := [name for name in sorted(files) if os.path.lexists(folder / name)]:
        raise UserError(f"{folder} already has {', '.join(taken)}; choose another folder")
    written: list[Path] = []
    for name, content in files.items():
        path = folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                written.append(path)
                file.write(content)
        except OSError as error:
            for ours in written:
                ours.unlink()
            raise UserError(f"cannot write {error.filename or path}: {error.strerror}") from None


def _family(architecture: str) -> Family:
    if architecture not in FAMILIES:
        raise UserError(f"there is no architecture {architecture!r}; choose from {', '.join(FAMILIES)}")
    return FAMILIES[architecture]


def _json(content: object) -> bytes:
    return f"{json.dumps(content, indent=2, ensure_ascii=False)}\n".encode()
