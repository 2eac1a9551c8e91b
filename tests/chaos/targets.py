"""What a chaos run serves: a manifest, or real models' shapes with random weights."""

import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.checkpoints import write_checkpoint
from benchmarks.gpu.shapes import real_config
from pdserve_api import UserError, load_manifest
from pdserve_tools.tiny import DRAFT_FOLDER
from tests.support.deployment import write_manifest

ROLES = ("prefill", "decode")

# Caches so small that pages are retracted, evicted and reused all the time, and a tier that is soon full.
_FOR_A_MANIFEST = [
    *("prefill.kvCacheTokens=1024", "decode.kvCacheTokens=2048", "prefill.maxBatchTokens=64"),
    *("kvCache.hostMemory=32Mi", "prefill.replicas=2", "decode.replicas=2"),
]
# The same for a random model, whose tokenizer makes a token of each byte of a prompt.
_FOR_SHAPES = [
    *("prefill.kvCacheTokens=4096", "decode.kvCacheTokens=3072", "kvCache.pageSize=16"),
    *("prefill.maxBatchTokens=256", "decode.maxBatchTokens=192", "model.maxContext=2048"),
    *("speculative.method=dspark", "speculative.blockSize=5", "speculative.verify=static"),
]
# An H200 holds three workers of each at once. Between them, each role has a worker that is never killed.
SHAPES = {
    "v41-served": ["prefill.replicas=1", "decode.replicas=2", "kvCache.hostMemory=256Mi"],
    "llama-8b": ["prefill.replicas=2", "decode.replicas=1", "kvCache.hostMemory=2Gi"],
}


@dataclass(frozen=True)
class Target:
    name: str
    manifest: Path
    overrides: list

    @property
    def spec(self):
        spec = load_manifest(self.manifest, self.overrides).spec
        if any(size > 1 for role in ROLES for size in spec.workers(role).parallelism.model_dump().values()):
            raise UserError("a worker of several ranks exits when one is frozen; set every parallelism to 1")
        if spec.topology != "split":
            raise UserError("faults are dealt to each role's own workers; set topology=split")
        return spec


def of_manifest(manifest, overrides):
    return Target(manifest.stem, manifest, [*_FOR_A_MANIFEST, *overrides])


def of_shapes(option, overrides, scratch):
    """`option` is NAME or NAME=FOLDER. A checkpoint that is not there yet is written."""
    name, _, given = option.partition("=")
    if name not in SHAPES:
        raise UserError(f"--shapes takes {' and '.join(SHAPES)}, not {name!r}")
    folder = Path(given).absolute() if given else scratch / name
    if not (folder / "config.json").exists():
        write_checkpoint(real_config(name, draft=True), folder, draft=True)
    architecture = json.loads((folder / "config.json").read_bytes())["model_type"]
    draft = {"draft": str(folder / DRAFT_FOLDER)} if (folder / DRAFT_FOLDER).exists() else {}
    manifest = write_manifest(scratch / f"{name}.json", folder, architecture, speculative=draft)
    return Target(name, manifest, [*_FOR_SHAPES, *SHAPES[name], *overrides])
