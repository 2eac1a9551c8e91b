"""Defines the pin, which holds a deployment's later workers to the files that its first ones served.

The operator keeps one for each revision, and `pdserve up` one for its run. A worker gets it as JSON in
`PIN_VARIABLE`, which an image that knows no pins ignores. Other releases read a stored pin, so these fields
stay, and a new one needs a default.
"""

from msgspec import Struct

from pdserve_api.wire import WIRE_VERSION, WorkerInfo

FIRST_RELEASE_WIRE = 2  # later releases can still compute its fingerprints of weights


class Pin(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """The fingerprints of a model and its draft, and the hub commits that they came from."""

    wire: int  # fingerprints are comparable only within one wire version
    weights: str
    tokenizer: str  # an empty or absent fingerprint holds the worker to nothing
    draft_weights: str | None = None
    commit: str | None = None  # None for a folder
    draft_commit: str | None = None
    inherited: bool = False  # from an earlier revision, and perhaps in part, until this one serves


def pin_of(info: WorkerInfo) -> Pin:
    return Pin(
        wire=WIRE_VERSION,
        weights=info.compatibility.model.weights,
        tokenizer=info.compatibility.model.tokenizer,
        draft_weights=info.compatibility.draft_weights,
        commit=info.commit,
        draft_commit=info.draft_commit,
    )
