"""Watches and replaces what a worker's draft model proposes."""

from collections import deque

import torch

from pdserve_worker.speculation.interface import Block


def intercept_drafts(worker, handle):
    """Calls `handle(sequence, length, block)` with each sequence's own rows. It may change the tokens.

    `length` is the device's, which may be ahead of `sequence.tokens`. A block has no logits if another
    tensor-parallel rank drew it.
    """
    engine, batches = worker.engine, deque()
    real, encode = engine.proposer, engine.codec.encode_draft
    real.keeps_logits = True

    def encode_draft(sequences):
        batches.append([each for each in sequences if each.group == engine.group])
        return encode(sequences)

    def propose(shape):
        tokens, confidence, logits = real(shape)
        tokens, lengths = tokens.clone(), engine.draft_inputs.buffers.sampling.position.tolist()
        for row, sequence in enumerate(batches.popleft()):
            own = [each[row] for each in logits if row < len(each)]
            handle(sequence, lengths[row], Block(tokens[row], confidence[row], own))
        return Block(tokens, confidence, logits)

    engine.codec.encode_draft, engine.proposer = encode_draft, propose


def replace_drafts(worker, tokens_after):
    """`tokens_after(sequence, emitted)` gives the start of each block. The real draft still runs."""

    def replace(sequence, length, block):
        tokens = tokens_after(sequence, length - len(sequence.request.prompt))[: len(block.tokens)]
        block.tokens[: len(tokens)] = torch.tensor(tokens)

    intercept_drafts(worker, replace)


def draft_block(worker, sequence):
    """Drafts for one sequence whose context is in the cache. Each of the logits is `[1, vocabulary]`."""
    engine, blocks = worker.engine, []
    real = engine.proposer
    real.keeps_logits = True
    engine.proposer = lambda shape: blocks.append(real(shape)) or blocks[0]
    engine.propose([sequence], 1)
    engine.proposer = real
    tokens, confidence, logits = blocks[0]
    return Block(tokens[0], confidence[0], [each[:1] for each in logits])
