"""Profiles of an imagined card, whose times follow from a formula."""

from pdserve_tools.plan.profile import ModelShape, Profile, PromptTime, StepTime

ROUND_TRIP = 0.001
PER_STEP, PER_STREAM, PER_KEY = 0.005, 3e-5, 3e-8
PER_ROW, PER_PAIR = 2.5e-5, 1e-9
CHUNK = 8192

LLAMA_8B = ModelShape("llama", "bfloat16", 16_060_000_000, {}, {})


def decode_seconds(streams, context):
    return PER_STEP + PER_STREAM * streams + PER_KEY * context


def prompt_seconds(tokens, start=0):
    return PER_ROW * (tokens - start) + PER_PAIR * (tokens**2 - start**2) / 2


def imagined_profile(model=LLAMA_8B, **handoffs):
    """`handoffs` has the seconds that each topology takes to send a token."""

    def prompts(longest, per_token):
        sizes = [2**power for power in range(4, longest.bit_length())]
        return [PromptTime(n, ROUND_TRIP + prompt_seconds(n) + n * per_token, n * per_token) for n in sizes]

    def step(streams, tokens, chunk=0):
        seconds = decode_seconds(streams, streams * tokens) + prompt_seconds(chunk)
        return StepTime(streams, streams * tokens, seconds, chunk)

    return Profile(
        profile=1,
        card="H200",
        gpu_bytes=140 * 2**30,
        model=model,
        round_trip=ROUND_TRIP,
        chunk_tokens=CHUNK,
        prompts={"colocated": prompts(2 * CHUNK, 0)}
        | {topology: prompts(CHUNK, per_token) for topology, per_token in handoffs.items()},
        decode=[step(streams, 100) for streams in (1, 7, 56, 224, 448)],
        long_decode=step(56, 2000),
        mixed=[step(streams, 100, 1024) for streams in (1, 56, 448)],
    )
