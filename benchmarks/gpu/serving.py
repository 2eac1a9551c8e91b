"""The settings that `pdserve up` serves the checkpoint with, each of which is a column of the table."""

import json
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.gpu.rows import DRAFT_BLOCK
from pdserve_api import UserError
from pdserve_api.manifest import admit
from pdserve_tools.tiny import DRAFT_FOLDER

INT4_FOLDER = "int4"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")

_WORDS = ("disaggregated", "draft", "int4")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")


@dataclass(frozen=True)
class Setting:
    name: str
    overrides: tuple[str, ...] = ()
    disaggregated: bool = False
    draft: bool = False
    int4: bool = False

    def varied(self, text: str) -> Self:
        """Adds `LABEL:CHANGE,...`, where a change is `PATH=VALUE`, `disaggregated`, `draft` or `int4`."""
        name, _, rest = text.partition(":")
        changes = _COMMA_OUTSIDE_BRACKETS.split(rest)
        if not name or not all("=" in change or change in _WORDS for change in changes):
            raise UserError(
                f"a variant is LABEL:PATH=VALUE,..., as in wide:prefill.maxBatchTokens=8192, not {text!r}"
            )
        overrides = (*self.overrides, *(change for change in changes if change not in _WORDS))
        return type(self)(
            name,
            overrides,
            self.disaggregated or "disaggregated" in changes,
            self.draft or "draft" in changes,
            self.int4 or "int4" in changes,
        )

    def manifest(self, checkpoint: Path) -> dict[str, Any]:
        """Sets only what it must, so that the rest is at its defaults."""
        uri = checkpoint / INT4_FOLDER if self.int4 else checkpoint
        spec: dict[str, Any] = {"model": {"uri": str(uri), "architecture": "llama"}}
        spec["router"] = {"maxQueue": 1024}  # a row's streams all arrive at once
        if self.draft:
            draft = str(checkpoint / DRAFT_FOLDER)
            spec["speculative"] = {
                "method": "dspark",
                "draft": draft,
                "blockSize": DRAFT_BLOCK,
                "verify": "static",
            }
        kind = {"apiVersion": "pdserve.dev/v1alpha1", "kind": "PDDeployment"}
        return kind | {"metadata": {"name": "bench"}, "spec": spec}

    def check(self, checkpoint: Path) -> None:
        admit(self.manifest(checkpoint), self.overrides, source=self.name)


class Up:
    def __init__(
        self, setting: Setting, checkpoint: Path, scratch: Path, tokenizer: Path | None = None
    ) -> None:
        self.name = setting.name
        manifest, content = scratch / "manifest.json", setting.manifest(checkpoint)
        if tokenizer:
            model = content["spec"]["model"]
            model["uri"] = str(_with_tokenizer(Path(model["uri"]), tokenizer, scratch))
        manifest.write_text(json.dumps(content))
        self._arguments = [str(manifest), *(f"--set={override}" for override in setting.overrides)]
        self._arguments += [] if setting.disaggregated else ["--colocated"]

    def command(self, port: int) -> list[str]:
        return [sys.executable, "-m", "pdserve_cli", "up", *self._arguments, "--port", str(port)]


def _with_tokenizer(checkpoint: Path, tokenizer: Path, scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for file in [*checkpoint.glob("model*"), *(tokenizer / name for name in TOKENIZER_FILES)]:
        (folder / file.name).symlink_to(file)
    config = json.loads((checkpoint / "config.json").read_bytes())
    # The old markers' ids are now those of text, which would end a reply.
    kept = {key: value for key, value in config.items() if not key.endswith("_token_id")}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder
