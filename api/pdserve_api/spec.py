"""The typed manifest. What one field may hold is stated here; how fields combine, in the rules."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from pdserve_api.layout import MAX_BLOCK_SIZE

GROUP = "pdserve.dev"
API_VERSION = f"{GROUP}/v1alpha1"
KIND = "PDDeployment"
GPU_RESOURCE = "nvidia.com/gpu"

RoleName = Literal["prefill", "decode"]
ROLES: tuple[RoleName, ...] = ("prefill", "decode")

Method = Literal["dspark", "mtp", "ngram"]
Verify = Literal["static", "adaptive"]

# No control characters, and no space at either end.
TEXT_PATTERN = r"^[^\x00-\x20\x7f]([^\x00-\x1f\x7f]*[^\x00-\x20\x7f])?$"
Name = Annotated[str, Field(max_length=253, pattern=TEXT_PATTERN)]
Location = Annotated[str, Field(max_length=4096, pattern=TEXT_PATTERN)]
Count = Annotated[int, Field(ge=1, le=1024)]
BlockSize = Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE)]
KubernetesObject = Annotated[
    dict[str, Any], Field(json_schema_extra={"x-kubernetes-preserve-unknown-fields": True})
]


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, serialize_by_alias=True, extra="forbid", frozen=True, strict=True
    )

    @model_validator(mode="before")
    @classmethod
    def _omit_nulls(cls, data: object) -> object:
        """As on a cluster, a field that is null counts as left out."""
        if not isinstance(data, dict):
            return data
        known = {field.alias for field in cls.model_fields.values()}
        return {key: value for key, value in data.items() if value is not None or key not in known}


class SecretRef(Section):
    name: Name = Field(description="A Secret in the deployment's namespace.")
    key: Name | None = Field(None, description="The Secret's key; may be left out if it has only one.")


class PullSecret(Section):
    name: Name = Field(description="A Secret in the deployment's namespace.")


class Model(Section):
    uri: Location = Field(description="A Hugging Face hub id, or a checkpoint's folder.")
    architecture: Name = Field(description="The model_type in the checkpoint's config.json.")
    revision: Name | None = Field(None, description="The hub branch, tag or commit; by default, main.")
    served_name: Name | None = Field(None, description="The name that clients use; by default, uri.")
    dtype: Literal["bfloat16", "float32"] = Field("bfloat16", description="Of the weights and the cache.")
    quantization: Literal["int8"] | None = Field(
        None, description="Rounds the weights as they load, on a CPU. The cache stays in dtype."
    )
    max_context: Annotated[int, Field(ge=2, le=2**24)] | None = Field(
        None, description="Most tokens in a prompt plus its output; by default, the model's own limit."
    )
    secret_ref: SecretRef | None = Field(None, description="Cluster only: holds the hub token.")
    volume: KubernetesObject | None = Field(
        None, description="Cluster only: a volume source with the checkpoint, mounted read-only at /models."
    )


class Speculative(Section):
    """Shared by both roles. A role's own section overrides it field by field."""

    method: Method | None = Field(None, description="How tokens are proposed. Equal on both roles.")
    draft: Location | None = Field(
        None, description="The draft's hub id or folder, unless it is in the checkpoint. Equal on both roles."
    )
    block_size: BlockSize | None = Field(
        None, description="Tokens proposed per step, 5 by default. One more is verified."
    )
    verify: Verify | None = Field(
        None, description="static, the default, verifies whole blocks; adaptive, only as much as pays."
    )
    attention_backend: Name | None = Field(
        None, description="The draft's attention backend; by default, auto."
    )


class RoleSpeculation(BaseModel, frozen=True):
    """What one role does, once overrides and defaults are applied."""

    method: Method | None = None
    draft: str | None = None
    block_size: int = 5
    verify: Verify = "static"
    attention_backend: str = "auto"


class Transfer(Section):
    backend: Literal["mooncake", "nixl"] = Field("mooncake", description="Moves state to decode workers.")
    protocol: Literal["tcp", "rdma"] = Field("tcp", description="What the backend runs over.")
    devices: list[Name] = Field([], max_length=64, description="The RDMA devices to use; by default, all.")


class KVCache(Section):
    page_size: int = Field(16, ge=1, le=1024, description="Tokens per page.")
    rounding: bool = Field(
        True, description="Keeps rows in the model's own FP8 and FP4 formats, if it has any; else in dtype."
    )
    prefix_cache: bool = Field(
        True, description="Keeps the pages of earlier prompts, for later ones to reuse."
    )


class Parallelism(Section):
    tp: Count = Field(1, description="Tensor-parallel size.")
    ep: Count = Field(1, description="Expert-parallel size, over the ranks of one pipeline stage.")
    pp: Count = Field(1, description="Pipeline stages.")
    dp: Count = Field(1, description="Data-parallel attention groups.")
    cp: Count = Field(1, description="Context-parallel size.")

    @property
    def stage_ranks(self) -> int:
        return self.tp * self.dp * self.cp

    @property
    def ranks(self) -> int:
        return self.stage_ranks * self.pp


class Resources(Section):
    requests: dict[str, int | float | str] = Field({}, description="As in a container's resources.")
    limits: dict[str, int | float | str] = Field({}, description="As in a container's resources.")


class Workers(Section):
    replicas: Count | None = Field(
        None, description="How many workers. Left out, it is 1 locally and an autoscaler's on a cluster."
    )
    parallelism: Parallelism = Field(Parallelism(), description="How one worker is split into ranks.")
    nodes: Count = Field(
        1, description="Cluster only: machines that one worker spans. Above 1 it needs LeaderWorkerSet."
    )
    kv_cache_tokens: Annotated[int, Field(ge=1, le=2**31 - 1)] | None = Field(
        None, description="Tokens in each worker's cache; by default, from the memory available."
    )
    max_batch_tokens: Annotated[int, Field(ge=1, le=2**17)] | None = Field(
        None, description="Most tokens computed in one step; by default, what suits the device."
    )
    speculative: Speculative | None = Field(None, description="Overrides the shared section for this role.")
    resources: Resources = Field(Resources(), description="Cluster only: what each pod needs.")
    pod_template: KubernetesObject | None = Field(None, description="Cluster only: merged into each pod.")


class Service(Section):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = Field(
        "ClusterIP", description="The Service's type."
    )
    port: int = Field(8000, ge=1, le=65535, description="The Service's port.")
    annotations: dict[str, str] = Field({}, description="The Service's annotations.")


class Router(Section):
    replicas: Count = Field(1, description="Cluster only: how many routers. Locally there is one.")
    max_queue: int = Field(
        256, ge=1, le=4096, description="Requests that may wait for a first token, per decode worker."
    )
    api_key_secret_ref: SecretRef | None = Field(
        None, description="Cluster only: holds the API key. Locally it comes from PDSERVE_API_KEY."
    )
    service: Service = Field(Service(), description="Cluster only: how clients reach the routers.")
    pod_template: KubernetesObject | None = Field(None, description="Cluster only: merged into each pod.")


class Rollout(Section):
    max_surge: int = Field(1, ge=0, le=1024, description="Cluster only: extra workers per role in a rollout.")
    max_unavailable: int = Field(
        0, ge=0, le=1024, description="Cluster only: workers per role that a rollout may take away."
    )
    drain_seconds: int = Field(
        120, ge=0, le=86400, description="How long a process that is stopping may finish its requests."
    )


class NetworkPolicy(Section):
    enabled: bool = Field(True, description="Closes the workers' ports to all but this deployment's pods.")


class Monitoring(Section):
    enabled: bool = Field(True, description="Lets Prometheus find and scrape this deployment's pods.")


class Spec(Section):
    model: Model = Field(description="What to serve.")
    speculative: Speculative | None = Field(None, description="Speculative decoding; off if left out.")
    transfer: Transfer = Field(Transfer(), description="How prefill hands state to decode.")
    kv_cache: KVCache = Field(KVCache(), description="The cache's layout, shared by both roles.")
    prefill: Workers = Field(Workers(), description="The workers that compute prompts.")
    decode: Workers = Field(Workers(), description="The workers that generate tokens.")
    router: Router = Field(Router(), description="The OpenAI-compatible front end.")
    rollout: Rollout = Field(Rollout(), description="How processes are replaced and stopped.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="What workers compute on.")
    image: Location | None = Field(None, description="Cluster only: the workers' image.")
    image_pull_secrets: list[PullSecret] = Field(
        [], max_length=16, description="Cluster only: registry credentials for all of the pods."
    )
    network_policy: NetworkPolicy = Field(NetworkPolicy(), description="Cluster only: network isolation.")
    monitoring: Monitoring = Field(Monitoring(), description="Cluster only: metrics collection.")

    def workers(self, role: RoleName) -> Workers:
        return self.prefill if role == "prefill" else self.decode

    def speculation(self, role: RoleName) -> RoleSpeculation:
        """Its `method` is None where the role does not speculate."""
        settings: dict[str, Any] = {}
        for section in (self.speculative, self.workers(role).speculative):
            if section is not None:
                settings |= section.model_dump(by_alias=False, exclude_none=True)
        return RoleSpeculation(**settings)


class Metadata(Section):
    name: Name = Field(description="The deployment's name.")
    namespace: Name | None = Field(None, description="Cluster only: its namespace.")
    labels: dict[str, str] = Field({}, description="Cluster only: its labels.")
    annotations: dict[str, str] = Field({}, description="Cluster only: its annotations.")


class PDDeployment(Section):
    """A model served by a router, prefill workers and decode workers."""

    api_version: Literal["pdserve.dev/v1alpha1"] = Field(description="The manifest's version.")
    kind: Literal["PDDeployment"] = Field(description="The manifest's kind.")
    metadata: Metadata = Field(description="Names the deployment.")
    spec: Spec = Field(description="What to run.")
