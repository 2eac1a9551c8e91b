"""`pdserve init` prints a model's manifest, or writes a tiny random model."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pdserve_api.errors import UserError
from pdserve_api.families import architecture_of, built_in_draft
from pdserve_cli.extras import missing_worker_packages, require_worker_extra
from pdserve_cli.hints import command_line

if TYPE_CHECKING:
    from pdserve_api.spec import Spec

_SPECULATION_HINT = "  # speculative: {method: ngram, verify: adaptive}\n"
_ROLE_HINTS = """\
  # prefill: {replicas: 1}
  # decode: {replicas: 1, kvCacheTokens: 32768}
"""


def init(
    model: Annotated[
        str,
        typer.Argument(
            help="A Hugging Face hub id or URL, or a checkpoint's folder. With --tiny, a folder to write."
        ),
    ],
    revision: Annotated[str | None, typer.Option(help="The hub branch, tag or commit.")] = None,
    tiny: Annotated[
        str | None,
        typer.Option(
            metavar="ARCHITECTURE",
            help="Write a tiny random model of this family, its draft and manifest.yaml.",
        ),
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="dspark|mtp|eagle3|dflash",
            help="With --tiny, the kind of draft. The usual one is mtp for a family with an MTP layer, "
            "and dspark for the others and for deepseek_v4, which takes both.",
            show_default="the family's usual one",
        ),
    ] = None,
) -> None:
    """Print a manifest for a model. Fetches only its config.json.

    If the checkpoint holds a DSpark draft or an MTP layer, the manifest turns it on. With --tiny, it writes
    a checkpoint with the publisher's tensor names and formats, a tokenizer of single bytes and a context of
    2,048 tokens. That model's replies are noise. --tiny needs the worker extra, and writes nothing if one
    of its files exists.
    """
    if not model:
        raise UserError("the model or folder is an empty string")
    if tiny is None and method is not None:
        raise UserError("--method chooses a tiny model's draft; add --tiny, or leave it out")
    if tiny is None:
        print(_describe(model, revision), end="")
    elif revision is not None:
        raise UserError("a tiny model has no revisions; leave out --revision")
    else:
        _write_tiny(tiny, Path(model), method)


def _describe(model: str, revision: str | None) -> str:
    from pdserve_api.hub import read_config
    from pdserve_api.locations import remote_source
    from pdserve_api.quantisation import read_quantisation
    from pdserve_cli.sources import check_roles

    config = read_config(model, revision)
    architecture = architecture_of(config)
    if not isinstance(architecture, str):
        raise UserError(f"the config.json of {model} has no model_type, so it is not a model's checkpoint")
    # The manifest may be saved anywhere, and a relative folder would be relative to it.
    if Path(model).is_dir():
        uri = str(Path(model).resolve())
    else:
        remote = remote_source(model, revision)
        uri, revision = remote.name, remote.revision
    source = {"uri": uri, "architecture": architecture} | ({"revision": revision} if revision else {})
    manifest, spec = _manifest(_deployment_name(uri), source, _built_in_draft(config))
    read_quantisation(config, uri)
    if not missing_worker_packages():
        check_roles(spec, ["decode"], config, None)
    return manifest


def _write_tiny(architecture: str, folder: Path, method: str | None) -> None:
    require_worker_extra("tiny models need")
    from pdserve_tools.tiny import DRAFT_FOLDER, tiny_config, tiny_files, write_new_files

    config, name = (
        tiny_config(architecture, method=method, images=True),
        _deployment_name(f"tiny-{architecture}"),
    )
    manifest, _ = _manifest(
        name,
        {"uri": ".", "architecture": architecture, "servedName": name},
        _built_in_draft(config)
        or {"method": method or "dspark", "draft": f"./{DRAFT_FOLDER}", "blockSize": 5},
    )
    write_new_files(folder, tiny_files(config, method=method) | {"manifest.yaml": manifest.encode()})
    print("Wrote a model with random weights, so its replies are noise. To serve it:")
    print(f"  {command_line('up', str(folder / 'manifest.yaml'))}")


def _built_in_draft(config: dict[str, Any]) -> dict[str, Any] | None:
    found = built_in_draft(config)
    return {"method": found[0], "blockSize": found[1]} if found else None


def _manifest(name: str, model: dict[str, str], speculative: dict[str, Any] | None) -> tuple[str, "Spec"]:
    import yaml

    from pdserve_api.manifest import admit
    from pdserve_api.spec import API_VERSION, KIND

    document: dict[str, Any] = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": name},
        "spec": {"model": model} | ({"speculative": speculative} if speculative else {}),
    }
    spec = admit(document, source=f"the manifest for {model['uri']}").spec
    hints = _ROLE_HINTS if speculative else _SPECULATION_HINT + _ROLE_HINTS
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True) + hints, spec


def _deployment_name(uri: str) -> str:
    from pdserve_api.rules.general import MAX_NAME_LENGTH

    name = "-".join(re.findall(r"[a-z0-9]+", Path(uri).name.lower()))
    return (name if name[:1].isalpha() else f"model-{name}")[:MAX_NAME_LENGTH].rstrip("-")
