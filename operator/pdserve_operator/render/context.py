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
    download_bytes: int | None = None  # of the model and its draft, once a Job has measured them
    live_routers: int = 1  # the count in the routers' Deployment

    @property
    def leaves_router_count(self) -> bool:
        """Whether an HPA or `kubectl scale` decides. A count of zero is never left as it is."""
        return "replicas" not in self.spec.router.model_fields_set and self.live_routers > 0

    @property
    def router_replicas(self) -> int:
        return self.live_routers if self.leaves_router_count else self.spec.router.replicas

    @property
    def revision(self) -> str:
        return revision_hash(self.spec, self.wire)
