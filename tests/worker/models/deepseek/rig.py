"""Drives one request through a worker's model by hand."""

import json

import torch

from pdserve_api.launch import Speculation
from pdserve_worker.sequence import Sequence, Span
from tests.support.drafts import draft_block, intercept_drafts
from tests.support.workers import launch_for, make_request, poisoned_worker

DSPARK = Speculation(method="dspark", block_size=5)


def settings_for(folder, **settings):
    return {"architecture": json.loads((folder / "config.json").read_text())["model_type"]} | settings


def load(folder, **settings):
    return poisoned_worker(launch_for(folder, **settings_for(folder, **settings)))


def placed(worker, tokens, **sampling):
    """A request, by default greedy, whose pages are out of order."""
    sequence = Sequence(make_request(list(tokens), **{"temperature": 0} | sampling))
    sequence.pages, sequence.slot = list(range(worker.pool.pages))[::-1], 1
    return sequence


def chunked_logits(worker, tokens, cuts):
    """Every position's logits, from steps that end at each of `cuts` and at the end."""
    sequence, engine, parts = placed(worker, tokens), worker.engine, []
    for start, stop in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        span = Span(sequence.pages, start, tokens[start:stop], stop - start, sequence.slot)
        parts.append(engine.ops.logits(engine.runner.forward([span]).hidden, engine.sampler.head))
    return torch.cat(parts)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))


def record_draft_logits(worker):
    """Returns a dict that fills with each block's logits, by the request's seed and tokens."""
    recorded = {}

    def record(sequence, length, block):
        # While steps overlap, the host does not have the tokens yet.
        tokens = [*sequence.request.prompt, -length] if worker.engine.overlaps else sequence.tokens
        recorded.setdefault((sequence.request.sampling.seed, *tokens), []).append(torch.stack(block.logits))

    intercept_drafts(worker, record)
    return recorded


def fresh_draft_logits(worker, tokens, **sampling):
    """From one pass over the whole context: no chunks, rollback, retraction or transfer."""
    sequence = placed(worker, tokens, **sampling)
    worker.engine.runner.forward([Span(sequence.pages, 0, list(tokens[:-1]), 0, sequence.slot)])
    return torch.cat(draft_block(worker, sequence).logits)
