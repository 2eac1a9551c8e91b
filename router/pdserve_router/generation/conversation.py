"""Names the conversation that a call belongs to, so that a canary keeps it on one side."""

from itertools import islice

from pdserve_router.generation.call import Call
from pdserve_router.text.chat import Chat, Image

# This runs on the loop, so it reads only so much.
_PIECES = 16
_EDGE = 256  # characters or tokens, at each end of a piece


def conversation_of(call: Call) -> str:
    """A chat is known by what its user said before the first reply, and any other call by its prompt.

    System messages are left out, since clients write the date and other changing things into them.
    """
    pieces: list[object] = []
    if isinstance(call.prompt, Chat):
        for turn in islice(call.prompt.turns, _PIECES):
            if turn.role == "assistant" and pieces:
                break
            if turn.role == "user":
                pieces += [_ends(part) for part in turn.parts[:_PIECES]]
    else:
        pieces += [_ends(prompt) for prompt in call.prompt[:1]]
    return repr((call.tenant, pieces))


def _ends(piece: str | list[int]) -> object:
    return repr(piece) if isinstance(piece, Image) else (len(piece), piece[:_EDGE], piece[-_EDGE:])
