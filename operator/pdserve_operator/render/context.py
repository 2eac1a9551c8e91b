"""Holds the inputs of rendering."""

from dataclasses import dataclass, field

from pdserve_api.spec import Spec
from pdserve_operator.names import WIRE, Object, Owner
from pdserve_operator.revisions import revision_hash
from pdserve_operator.settings import Settings


@dataclass(frozen=True)
class Credentials:
    """Refers to a deployment's Secrets, each by a `secretKeyRef`: a name and a key."""

    internal: Object
    api_key: Object
    hub_token: Object | None
    values: tuple[str, ...] = field(default=(), repr=False)  # never rendered, only kept out of messages


@dataclass(frozen=True)
class Context:
    """All that a deployment's objects are rendered from."""

    owner: Owner
    spec: Spec
    settings: Settings
    credentials: Credentials
    wire: str = WIRE  # of the workers that the spec asks for

    @property
    def revision(self) -> str:
        return revision_hash(self.spec, self.wire)
