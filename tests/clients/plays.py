"""What the reciting model says to each client, and how the official SDKs are started against it."""

import sys

from tests.clients.isolated import KEY, MODEL, ROOT, URL
from tests.router.agents import hermes

COUNTING = [f"{number}, " for number in range(400)]  # long enough to be interrupted
ANSWER = "".join(COUNTING)
# A call is one token, or a grammar would force its first bytes one by one.
WEATHER = [
    ["<think>", "I need ", "a tool.", "</think>", "Let me ", "see.", hermes("weather", city="Tromsø")],
    [hermes("clock", city="Oslo")],
    COUNTING,
]
SAID = [
    ["I need a tool.", "Let me see.", [["weather", {"city": "Tromsø"}]]],
    ["", "", [["clock", {"city": "Oslo"}]]],
    ["", ANSWER, []],
]


def sdk(protocol, form):
    """The system prompt is its own, so that it finds no other client's prefix."""
    arguments = (protocol, form, URL, KEY, MODEL, f"{protocol} {form}: be good.")
    return {"command": [sys.executable, ROOT / "tests/router/agents.py", *arguments], "env": {}}
