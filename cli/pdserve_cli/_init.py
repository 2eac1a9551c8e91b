"""`pdserve init`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from pdserve_api._errors import UserError

_HINTS = """\
  # speculative: {method: ngram, verify: adaptive}
  # prefill: {replicas: 1, maxBatchTokens: 512}
  # decode: {replicas: 1, kvCacheTokens: 32768}
"""


def init(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub id, or a checkpoint's folder.")],
    revision: Annotated[str | None, typer.Option(help="The hub branch, tag or commit.")] = None,
) -> None:
    """Print a manifest for a model. Fetches only its config.json."""
    import yaml

    from pdserve_api._hub import read_config
    from pdserve_api._manifest import admit
    from pdserve_api._spec import API_VERSION, KIND

    architecture = read_config(model, revision).get("model_type")
    if not isinstance(architecture, str):
        raise UserError(f"the config.json of {model} has no model_type, so it is not a model's checkpoint")
    # The manifest may be saved anywhere, and a relative folder would be relative to it.
    uri = str(Path(model).resolve()) if Path(model).is_dir() else model
    source = {"uri": uri, "architecture": architecture} | ({"revision": revision} if revision else {})
    document: dict[str, Any] = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": _deployment_name(uri)},
        "spec": {"model": source},
    }
    admit(document, source=model)
    print(yaml.safe_dump(document, sort_keys=False, allow_unicode=True) + _HINTS, end="")


def _deployment_name(uri: str) -> str:
    from pdserve_api._rules.general import MAX_NAME_LENGTH

    name = "-".join(re.findall(r"[a-z0-9]+", Path(uri).name.lower()))
    return (name if name[:1].isalpha() else f"model-{name}")[:MAX_NAME_LENGTH].rstrip("-")
