"""Writes and reads the signatures of thinking blocks. They prove nothing, and are not checked.

A client that asks not to be shown the thinking still has to send it back, so its signature carries it.
"""

import base64

_MARK = "pdserve:"


def signature(omitted: str) -> str:
    return _MARK + base64.b64encode(omitted.encode()).decode()


def omitted_thinking(given: str | None) -> str:
    """Returns nothing for another server's signature."""
    if not given or not given.startswith(_MARK):
        return ""
    try:
        return base64.b64decode(given.removeprefix(_MARK), validate=True).decode()
    except ValueError:
        return ""
