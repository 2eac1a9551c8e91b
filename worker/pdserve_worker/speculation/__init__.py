"""Speculative decoding: drafts that propose tokens, and policies that choose how many to verify."""

import logging

from pdserve_api.hub import fetch_checkpoint
from pdserve_api.launch import Speculation
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.deepseek.model import DeepSeek
from pdserve_worker.speculation.dflash import read_dflash_config
from pdserve_worker.speculation.dspark.config import read_dspark_config
from pdserve_worker.speculation.dspark.deepseek import DeepSeekDraft
from pdserve_worker.speculation.dspark.draft import DSparkDraft
from pdserve_worker.speculation.eagle3.draft import load_eagle3
from pdserve_worker.speculation.interface import Draft, Target
from pdserve_worker.speculation.mtp.draft import load_mtp

_log = logging.getLogger(__name__)


def load_draft(speculation: Speculation, target: Target) -> Draft:
    if speculation.method == "ngram":
        return Draft(speculation.block_size)
    if speculation.method == "mtp":
        return load_mtp(target, speculation.block_size)
    if isinstance(target.model, DeepSeek) and not speculation.draft:
        return DeepSeekDraft(target.model, target, speculation.block_size, speculation.attention_backend)
    checkpoint = Checkpoint(fetch_checkpoint(speculation.draft)) if speculation.draft else target.checkpoint
    draft = load_standalone(speculation, target, checkpoint, speculation.attention_backend)
    if isinstance(draft, DSparkDraft):
        backends = target.ops.name, draft.attention_backend
        _log.info("attention backends: %s for the model, %s for the draft", *backends)
    return draft


def load_standalone(
    speculation: Speculation, target: Target, checkpoint: Checkpoint, attention_backend: str = "auto"
) -> Draft:
    """Loads a draft that has a checkpoint of its own."""
    if speculation.method == "eagle3":
        return load_eagle3(checkpoint, target, speculation.block_size)
    read_config = read_dflash_config if speculation.method == "dflash" else read_dspark_config
    return DSparkDraft(checkpoint, read_config(checkpoint), target, speculation.block_size, attention_backend)
