"""Finds a checkpoint's chat template, and the variant of a format that its publisher defines in code."""

import re
from pathlib import Path
from typing import Any

import msgspec

from pdserve_api.chat_template import ChatTemplate
from pdserve_api.errors import UserError
from pdserve_api.families import DEEPSEEK_V4_ENCODER, DEEPSEEK_V4_PREVIEW
from pdserve_worker.checkpoint.small_files import optional_json, read_text

_NO_DEFAULT = "{{ raise_exception('it has no template named default') }}"
_BROKEN = "{{ raise_exception('it does not compile') }}"
_EFFORT_CONSTANT = re.compile(r"^REASONING_EFFORT_(MAX|PROMPTS)\b", re.MULTILINE)


class _Named(msgspec.Struct):
    name: str
    template: str


def read_chat_template(folder: Path) -> str | None:
    """Returns one template, which takes the place of `tool_use` with tools and of `default` without."""
    templates = _named_templates(folder)
    if "tool_use" not in templates:
        return templates.get("default", _NO_DEFAULT if templates else None)
    with_tools, without = _as_branch(templates["tool_use"]), _as_branch(templates.get("default", _NO_DEFAULT))
    return "{% if tools is not none %}" + with_tools + "{% else %}" + without + "{% endif %}"


def chat_architecture(folder: Path) -> str:
    """Returns the `model_type`, except for the first DeepSeek V4 checkpoints, whose efforts differ."""
    config = optional_json(folder / "config.json")
    if (family := str(config.get("model_type", ""))) != "deepseek_v4":
        return family
    encoder = folder / DEEPSEEK_V4_ENCODER
    constants = _EFFORT_CONSTANT.findall(read_text(encoder)) if encoder.exists() else []
    if profile := config.get("dsv4_reasoning_effort_profile"):  # SGLang's key for converted checkpoints
        is_preview = profile == "preview"
    elif constants:
        is_preview = "PROMPTS" not in constants
    else:
        is_preview = not config.get("dspark_block_size")
    return DEEPSEEK_V4_PREVIEW if is_preview else family


def _named_templates(folder: Path) -> dict[str, str]:
    """Jinja files replace the tokenizer's config. A processor's `chat_template.json` comes last."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    if templates := {name: read_text(path) for name, path in files.items() if path.exists()}:
        return templates
    return _from_json(folder / "tokenizer_config.json") or _from_json(folder / "chat_template.json")


def _from_json(path: Path) -> dict[str, str]:
    kinds: Any = str | list[_Named] | dict[str, str] | None
    try:
        value = msgspec.convert(optional_json(path).get("chat_template"), kinds)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} has no valid chat_template: {error}") from None
    if isinstance(value, list):
        return {entry.name: entry.template for entry in value}
    return {"default": value} if isinstance(value, str) else value or {}


def _as_branch(source: str) -> str:
    """Makes a template render between two tags as it does alone.

    Jinja drops a template's last newline, the newline after a tag, and the indentation before one.
    """
    if ChatTemplate(source, {}).problem:
        source = _BROKEN
    return "\n" + re.sub(r"(\r\n|\r|\n)\Z", "", source) + "{{ '' }}"
