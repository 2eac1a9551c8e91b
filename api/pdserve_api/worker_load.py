"""Defines the load that a worker reports in its heartbeats."""

from msgspec import Struct


class WorkerLoad(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a worker has done since it started, for all routers together, and what it holds now.

    Routers pass it on to the operator, which may be of a later release. So a new field needs a default.
    """

    seconds: float = 0.0  # the worker's age
    prefill_seconds: float = 0.0  # in steps with a chunk of a prompt
    prompts: int = 0  # computed to their end
    prompt_tokens: int = 0  # of those, with what was cached
    decode_seconds: float = 0.0  # in the other steps
    decode_steps: int = 0
    stream_steps: int = 0  # the sum of those steps' batch sizes
    decoded_tokens: int = 0  # above `stream_steps` if drafts are accepted
    # The rest describe the present.
    base_step_seconds: float = 0.0  # of a decode step with the smallest batch so far
    usage: float = 0.0  # on decode, the share in use of its cache or of its batch, whichever is higher
    running: int = 0
    queued: int = 0  # on decode, requests without a first token, wherever they wait
    queued_tokens: int = 0  # in their prompts
