"""Defines the manifest's fields, with their limits and descriptions. `rules` checks how they combine."""

import contextlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel

from pdserve_api.adapter_source import MAX_ADAPTERS
from pdserve_api.launch import LogLevel
from pdserve_api.layout import MAX_BLOCK_SIZE
from pdserve_api.locations import LocationError, with_revision
from pdserve_api.quantities import parse_quantity

GROUP = "pdserve.dev"
API_VERSION = f"{GROUP}/v1alpha1"
KIND = "PDDeployment"
GPU_RESOURCE = "nvidia.com/gpu"

RoleName = Literal["prefill", "decode"]
ROLES: tuple[RoleName, ...] = ("prefill", "decode")

Topology = Literal["colocated", "paired", "split"]  # the simplest first

Method = Literal["dflash", "dspark", "eagle3", "mtp", "ngram"]
Verify = Literal["static", "adaptive"]

# No control characters, and no space at either end.
TEXT_PATTERN = r"^[^\x00-\x20\x7f]([^\x00-\x1f\x7f]*[^\x00-\x20\x7f])?$"
_PORT = "([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_COLLECTOR_PATTERN = rf"^https?://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])(:{_PORT})?(/[A-Za-z0-9._~/-]*)?$"
# As a browser sends it.
ORIGIN_PATTERN = r"^[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?$"
Name = Annotated[str, Field(max_length=253, pattern=TEXT_PATTERN)]
Location = Annotated[str, Field(max_length=4096, pattern=TEXT_PATTERN)]
_HOST = r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?|\[[0-9a-f:]+\]"
ImageHost = Annotated[str, Field(max_length=260, pattern=rf"^({_HOST})(:{_PORT})?$")]
Origin = Annotated[str, Field(max_length=253, pattern=ORIGIN_PATTERN)]
Count = Annotated[int, Field(ge=1, le=1024)]
BlockSize = Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE)]
KubernetesObject = Annotated[
    dict[str, Any], Field(json_schema_extra={"x-kubernetes-preserve-unknown-fields": True})
]


def pool_roles(topology: str) -> tuple[RoleName, ...]:
    """The roles that have pods and a count of their own. A paired or colocated pod counts as decode's."""
    return ROLES if topology == "split" else ("decode",)


class Section(BaseModel):
    """Base of the manifest's sections: strictly typed, in camel case, and without unknown fields."""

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


class ModelCache(Section):
    size: Name | None = Field(None, description="The size of a claim that the operator makes, such as 2Ti.")
    storage_class_name: Name | None = Field(
        None, description="That claim's class, which must offer ReadWriteMany; by default, the cluster's."
    )
    claim_name: Name | None = Field(
        None, description="In place of size: your own claim, which every worker's node can mount."
    )


class S3(Section):
    endpoint: Location | None = Field(None, description="The URL of a store other than Amazon's.")
    region: Name | None = Field(None, description="The bucket's region.")
    secret_name: Name | None = Field(
        None, description="A Secret with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and any AWS_SESSION_TOKEN."
    )


class Adapter(Section):
    name: Name = Field(description="The name that clients give as model.")
    uri: Location = Field(description="A LoRA adapter as PEFT saves it, named as in model.uri.")
    base_model: Name | None = Field(
        None, description="The hub id that it was trained on, if you mean to serve it on another model."
    )


class Model(Section):
    uri: Location = Field(
        description="A Hugging Face hub id, also as hf://owner/name@revision or as its page's URL, an "
        "s3://bucket/prefix, or a checkpoint's folder. A relative folder is relative to the manifest, or on "
        "a cluster to model.volume, and wins over a hub id of the same name."
    )
    architecture: Name = Field(description="The model_type in the checkpoint's config.json.")
    revision: Name | None = Field(None, description="The hub branch, tag or commit; by default, main.")
    served_name: Name | None = Field(
        None, description="The name that clients use; by default, uri, or the hub id in it if it is a URL."
    )
    aliases: list[Name] = Field(
        [], max_length=16, description="More names that clients may use. Replies have servedName."
    )
    adapters: list[Adapter] = Field(
        [], max_length=MAX_ADAPTERS, description="LoRA adapters. A change to this list restarts no pod."
    )
    adapter_memory: Name | None = Field(
        None, description="The memory that each rank keeps for adapters; by default, 1Gi."
    )
    chat_template: Annotated[str, Field(min_length=1, max_length=2**15)] | None = Field(
        None,
        description="A Jinja template in place of the checkpoint's chat format: the template itself, of "
        "up to 32,768 characters in any number of lines, or a file. A relative file is relative to the "
        "manifest, or on a cluster to model.volume.",
    )
    dtype: Literal["bfloat16", "float32"] = Field(
        "bfloat16", description="The data type of the weights and the cache."
    )
    quantization: Literal["int8", "fp8"] | None = Field(
        None,
        description="Rounds weights as they load. fp8 is made for GPUs, and leaves the embedding, "
        "the head and the draft as they are. int8 rounds them all, and runs only on a CPU, so device auto "
        "then means the CPU. A quantised checkpoint needs neither.",
    )
    max_context: Annotated[int, Field(ge=2, le=2**24)] | None = Field(
        None, description="Most tokens in a prompt plus its output; by default, the model's own limit."
    )
    secret_ref: SecretRef | None = Field(
        None,
        description="Cluster only: the Secret with the hub token, and its key if it has several. Locally, "
        "set HF_TOKEN.",
    )
    volume: KubernetesObject | None = Field(
        None,
        description="Cluster only: a volume source with the checkpoint, and perhaps the draft. It is "
        "mounted read-only at /models, or at uri if that is an absolute path elsewhere. User "
        "65532 must be able to read its files.",
    )
    cache: ModelCache | None = Field(
        None,
        description="Cluster only: a volume that one Job fills, and every worker reads. Compiled kernels are "
        "kept there too. Without it, each pod downloads the checkpoint to its node's disk.",
    )
    s3: S3 | None = Field(
        None, description="Cluster only: how to reach an s3:// address. Locally, set AWS's own variables."
    )


class Speculative(Section):
    """Configures speculative decoding for both roles. A role's own section overrides it by field."""

    method: Method | None = Field(
        None, description="How tokens are proposed. Without a method, speculation is off."
    )
    draft: Location | None = Field(
        None,
        description="The draft, named as in model.uri, unless the model's checkpoint holds it.",
    )
    revision: Name | None = Field(
        None, description="The draft's hub branch, tag or commit; by default, main."
    )
    block_size: BlockSize | None = Field(
        None,
        description="Tokens proposed per step, 5 by default. One more is verified. The roles may "
        "differ, except with dspark.",
    )
    verify: Verify | None = Field(
        None,
        description="With static, the default, whole blocks are verified. With adaptive, only as many "
        "tokens are verified as are likely to save time.",
    )
    attention_backend: Name | None = Field(
        None, description="The draft's attention backend: auto (the default), native, triton or reference."
    )


class RoleSpeculation(BaseModel, frozen=True):
    """One role's speculative settings, once overrides and defaults are applied."""

    method: Method | None = None
    draft: str | None = None
    block_size: int = 5
    verify: Verify = "static"
    attention_backend: str = "auto"


class Transfer(Section):
    backend: Literal["mooncake", "nixl"] = Field(
        "mooncake", description="The library that sends the KV cache to decode workers."
    )
    protocol: Literal["tcp", "rdma"] = Field("tcp", description="What the backend runs over.")
    devices: list[Name] = Field([], max_length=64, description="The RDMA devices to use; by default, all.")


class KVCache(Section):
    page_size: Annotated[int, Field(ge=1, le=1024)] | None = Field(
        None, description="Tokens per page. By default it is 64 if both roles run on GPUs, and otherwise 16."
    )
    dtype: Literal["fp8"] | None = Field(
        None,
        description="Keeps keys and values in FP8, for families with grouped-query attention. By default "
        "they are in model.dtype.",
    )
    rounding: bool = Field(
        True,
        description="Keeps the cache in the model's own FP8 and FP4 formats, if it has any. If false, the "
        "cache is in model.dtype.",
    )
    prefix_cache: bool = Field(
        True, description="Keeps the pages of earlier prompts, for later ones to reuse."
    )
    host_memory: Name | None = Field(
        None,
        description="Host memory in which each prefill or colocated worker keeps evicted prefixes, such as "
        "64Gi. By default there is none.",
    )
    share_across_keys: bool = Field(
        False,
        description="Lets a request reuse pages that were cached for another API key. The holder of one key "
        "can then learn what the others' prompts contain.",
    )

    @property
    def host_bytes(self) -> int:
        return int(parse_quantity(self.host_memory) or 0)


class Parallelism(Section):
    tp: Count = Field(1, description="Tensor-parallel size. A worker has tp * pp * dp * cp ranks.")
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
    requests: dict[str, int | float | str] = Field(
        {}, description="Each pod's requests, as in a container's resources."
    )
    limits: dict[str, int | float | str] = Field(
        {},
        description="Each pod's limits, as in a container's resources. A pod with nvidia.com/gpu tolerates "
        "that taint, and fails rather than use the CPU.",
    )

    @field_validator("requests", "limits", mode="before")
    @classmethod
    def _omit_null_amounts(cls, data: object) -> object:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class Workers(Section):
    """Configures the workers of one role."""

    replicas: Count | None = Field(
        None,
        description="How many workers, or pairs of them; by default, 1. On a cluster, leave it out to scale "
        "the role's PDPool instead. Locally, at most 64 workers run in all.",
    )
    parallelism: Parallelism = Field(Parallelism(), description="How one worker is split into ranks.")
    nodes: Count = Field(
        1,
        description="Cluster only: how many machines one worker spans. Above 1 it needs LeaderWorkerSet. "
        "Locally, all ranks run on one machine.",
    )
    kv_cache_tokens: Annotated[int, Field(ge=1, le=2**31 - 1)] | None = Field(
        None,
        description="Tokens in each worker's cache; by default, from the memory available. A prompt plus "
        "its output must fit in both roles' caches.",
    )
    max_batch_tokens: Annotated[int, Field(ge=1, le=2**17)] | None = Field(
        None,
        description="Most tokens computed in one step. On prefill it is the chunk size, by default 512 on a "
        "CPU and 8,192 on a GPU. A colocated step holds one "
        "chunk beside its decoding requests; while requests decode, the default chunk is 128 on "
        "a CPU and 1,024 on a GPU. On decode it limits how many requests run at once. By "
        "default, up to 256 run on a CPU, within 512 tokens, and up to 4,096 on a GPU.",
    )
    speculative: Speculative | None = Field(
        None,
        description="Overrides the shared section for this role. The method and the draft must be equal on "
        "both roles.",
    )
    resources: Resources = Field(Resources(), description="Cluster only: what each pod needs.")
    pod_template: KubernetesObject | None = Field(
        None, description="Cluster only: part of a pod template, which is merged into each pod."
    )


class Service(Section):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = Field(
        "ClusterIP", description="The type of the routers' Service."
    )
    port: int = Field(8000, ge=1, le=65535, description="The Service's port.")
    annotations: dict[str, str] = Field({}, description="The Service's annotations.")


class Tracing(Section):
    endpoint: str = Field(
        max_length=2048,
        pattern=_COLLECTOR_PATTERN,
        description="The URL of an OpenTelemetry collector's OTLP/HTTP port, such as "
        "http://otel-collector:4318.",
    )


class Router(Section):
    replicas: Count = Field(
        1,
        description="Cluster only: how many routers. Leave it out to scale their Deployment instead, as with "
        "an HPA. Locally there is one.",
    )
    max_queue: int = Field(
        256,
        ge=1,
        le=4096,
        description="How many requests may wait for a first token, per router and decode worker.",
    )
    api_key_secret_ref: SecretRef | None = Field(
        None,
        description="Cluster only: the Secret with the API key, and its key if it has several. By default, "
        "the operator generates one. Locally, set PDSERVE_API_KEY.",
    )
    cors_origins: list[Origin] = Field(
        [],
        max_length=64,
        description="The origins of web pages that may call the router from a browser, such as "
        "https://chat.example.com: in lower case, and without a path or a default port.",
    )
    image_hosts: list[ImageHost] = Field(
        [],
        max_length=64,
        description="The hosts from which the router may fetch an image's URL, in lower case: HOST for the "
        "scheme's own port, or HOST:PORT. `data:` URLs always work.",
    )
    log_level: LogLevel = Field("info", description="The least severe messages that a router logs.")
    tracing: Tracing | None = Field(None, description="Sends a trace of each request to a collector.")
    resources: Resources = Field(Resources(), description="Cluster only: what each pod needs.")
    service: Service = Field(Service(), description="Cluster only: how clients reach the routers.")
    pod_template: KubernetesObject | None = Field(
        None, description="Cluster only: part of a pod template, which is merged into each pod."
    )


class Canary(Section):
    percent: int = Field(
        ge=0, le=100, description="The share of conversations that the new revision gets. 100 completes it."
    )


class Rollout(Section):
    max_surge: int = Field(1, ge=0, le=1024, description="Cluster only: extra workers per role in a rollout.")
    max_unavailable: int = Field(
        0, ge=0, le=1024, description="Cluster only: workers per role that a rollout may take away."
    )
    drain_seconds: int = Field(
        120,
        ge=0,
        le=86400,
        description="How long a stopping worker keeps requests that another could resume. Off a cluster, "
        "it limits every drain.",
    )
    canary: Canary | None = Field(
        None,
        description="Cluster only: stops a new revision at a share of the requests, until the share is "
        "raised or the field is removed.",
    )


class Autoscaling(Section):
    ttft_seconds: float = Field(
        2.0, ge=0.001, le=3600, description="The target for the time to a request's first token."
    )
    itl_seconds: float = Field(
        0.05, ge=0.0001, le=60, description="The target for the mean time between a request's tokens."
    )
    min_replicas: int = Field(
        1, ge=0, le=1024, description="Fewest workers of each role. With 0, an idle deployment sleeps."
    )
    max_gpus: int = Field(
        alias="maxGPUs",
        ge=1,
        le=2**16,
        description="Most GPUs for all roles together. Each rank of a worker counts as one, also on CPUs.",
    )
    scale_down_seconds: Annotated[int, Field(ge=1, le=86400)] | None = Field(
        None,
        description="How long a worker must have been spare before it goes. By default it is 300, or twice "
        "the time that a worker takes to start if that is longer.",
    )
    idle_seconds: int = Field(
        900, ge=1, le=604800, description="With minReplicas 0, how long after the last request it sleeps."
    )


class NetworkPolicy(Section):
    enabled: bool = Field(
        True,
        description="Creates NetworkPolicies that close the workers' ports to all but this deployment's "
        "pods and Prometheus.",
    )


class Monitoring(Section):
    enabled: bool = Field(
        True, description="Labels this deployment's pods so that Prometheus finds and scrapes them."
    )


class Spec(Section):
    model: Model = Field(description="What to serve.")
    topology: Topology = Field(
        "split",
        description="With split, each role has a pool. With paired, each pod holds a prefill and a decode "
        "worker, which hand over through GPU memory. With colocated, one worker does both. The last two "
        "scale by decode.replicas.",
    )
    speculative: Speculative | None = Field(None, description="Speculative decoding; off if left out.")
    transfer: Transfer = Field(Transfer(), description="How prefill hands state to decode.")
    kv_cache: KVCache = Field(KVCache(), description="The cache's layout, shared by both roles.")
    prefill: Workers = Field(Workers(), description="The workers that compute prompts.")
    decode: Workers = Field(Workers(), description="The workers that generate tokens.")
    router: Router = Field(Router(), description="The OpenAI-compatible front end.")
    rollout: Rollout = Field(Rollout(), description="How processes are replaced and stopped.")
    autoscaling: Autoscaling | None = Field(
        None, description="Cluster only: has the operator size the roles for these targets; off if left out."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto",
        description="What workers compute on. With auto, it is a GPU if torch finds one. On a cluster, cuda "
        "requests one GPU for each rank.",
    )
    image: Location | None = Field(
        None, description="Cluster only: the workers' image; by default, the chart's workerImage."
    )
    image_pull_secrets: list[PullSecret] = Field(
        [],
        max_length=16,
        description="Cluster only: Secrets with registry credentials, for workers and routers.",
    )
    network_policy: NetworkPolicy = Field(NetworkPolicy(), description="Cluster only: network isolation.")
    monitoring: Monitoring = Field(Monitoring(), description="Cluster only: metrics collection.")

    @property
    def pools(self) -> tuple[RoleName, ...]:
        return pool_roles(self.topology)

    def workers(self, role: RoleName) -> Workers:
        """The settings of the workers that do the role's work. Colocated ones have decode's."""
        return self.prefill if role == "prefill" and self.topology != "colocated" else self.decode

    def replica_roles(self, pool: RoleName) -> tuple[RoleName, ...]:
        """The roles whose workers make up one of the pool's replicas."""
        return ROLES if self.topology == "paired" else (pool,)

    def tier_bytes(self, pool: RoleName) -> int:
        """The part of a host tier that each of the pool's pods holds."""
        has_tier = pool == "prefill" or self.topology != "split"
        return self.kv_cache.host_bytes // self.workers(pool).nodes * has_tier

    def replica_ranks(self, pool: RoleName) -> int:
        return sum(self.workers(role).parallelism.ranks for role in self.replica_roles(pool))

    def speculation(self, role: RoleName) -> RoleSpeculation:
        """Its `method` is None where the role does not speculate. Its `draft` includes any revision."""
        settings = self.speculative_fields(role)
        if (revision := settings.pop("revision", None)) and "draft" in settings:
            with contextlib.suppress(LocationError):  # a rule refuses it
                settings["draft"] = with_revision(settings["draft"], revision)
        return RoleSpeculation(**settings)

    def speculative_fields(self, role: RoleName) -> dict[str, Any]:
        """Returns the fields that are given for a role, as they are written."""
        settings: dict[str, Any] = {}
        for section in (self.speculative, self.workers(role).speculative):
            if section is not None:
                settings |= section.model_dump(by_alias=False, exclude_none=True)
        return settings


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
