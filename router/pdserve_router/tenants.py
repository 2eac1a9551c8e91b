"""Names the tenant behind a key, and the sender of a request."""

import hashlib
from typing import NamedTuple

from pdserve_api.key_format import TenantSettings

UNNAMED = "unnamed"


class Tenant(NamedTuple):
    """Whoever holds a key, or one of the keys of a name."""

    id: str = ""  # a digest, which is all that workers learn; empty where no key is needed
    settings: TenantSettings = TenantSettings()

    @staticmethod
    def of(key: str, settings: TenantSettings) -> "Tenant":
        identity = key if settings.name is None else f"named {settings.name}"  # no key has a space
        return Tenant(hashlib.sha256(f"pdserve tenant:{identity}".encode()).hexdigest()[:32], settings)

    @property
    def name(self) -> str | None:
        """For the log and traces. Metrics are open to all, so they show nothing that is made from a key."""
        return self.settings.name or (f"{UNNAMED}-{self.id[:8]}" if self.id else None)


class Sender(NamedTuple):
    """Whose shares a request counts towards. All but the priority are digests."""

    tenant: str = ""
    tenant_priority: int = 0
    address: str = ""
    user: str = ""
