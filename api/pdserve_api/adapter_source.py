"""Names a LoRA adapter's files. The operator or `pdserve up` tells routers of it, and they tell workers.

The operator stores these, and other releases read them. So these fields stay, and a new one needs a default.
"""

from msgspec import Struct, structs

MAX_ADAPTERS = 64
DEFAULT_ADAPTER_MIB = 1024


class AdapterSource(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An entry of `model.adapters`. Once a worker has loaded it, it is pinned to what that worker found."""

    name: str
    uri: str
    base_model: str | None = None
    fingerprint: str = ""
    commit: str | None = None  # None for a folder

    @property
    def unpinned(self) -> "AdapterSource":
        return structs.replace(self, fingerprint="", commit=None)


def with_pins(sources: list[AdapterSource], known: list[AdapterSource]) -> list[AdapterSource]:
    """Gives each source without a pin the first one that `known` has for it."""
    pins = {each.unpinned: each for each in reversed(known) if each.fingerprint}
    return [pins.get(source, source) for source in sources]
