"""Defines the launch records that start a worker or a router, locally and on a cluster alike.

`python -m pdserve_worker` and `python -m pdserve_router` read their launch record, as JSON, from
`LAUNCH_VARIABLE`. Secrets come in variables of their own, so that a record is safe to show.

On a cluster, the image that reads a record may be older than the operator that wrote it. So a record
leaves out defaults, which must never change, and an option that the reader does not know is refused.
"""

from typing import Literal

from msgspec import Struct, structs

from pdserve_api.adapter_source import DEFAULT_ADAPTER_MIB
from pdserve_api.wire import Role

LAUNCH_VARIABLE = "PDSERVE_LAUNCH"
SECRET_VARIABLE = "PDSERVE_INTERNAL_SECRET"
API_KEY_VARIABLE = "PDSERVE_API_KEY"
# Each names a file of keys that may change, and wins over its plain variable.
SECRET_FILE_VARIABLE = "PDSERVE_INTERNAL_SECRET_FILE"
API_KEY_FILE_VARIABLE = "PDSERVE_API_KEY_FILE"
POD_IP_VARIABLE = "PDSERVE_POD_IP"
PIN_VARIABLE = "PDSERVE_PIN"  # a worker's `Pin`, once its deployment has served
REVISION_VARIABLE = "PDSERVE_REVISION"  # the deployment's revision that a worker belongs to
TRAFFIC_VARIABLE = "PDSERVE_TRAFFIC"  # a router's `Traffic`, until the operator sends another
# A LeaderWorkerSet sets these two in each of its pods.
NODE_VARIABLE = "LWS_WORKER_INDEX"
LEADER_VARIABLE = "LWS_LEADER_ADDRESS"
RESERVED_VARIABLES = (
    LAUNCH_VARIABLE,
    SECRET_VARIABLE,
    SECRET_FILE_VARIABLE,
    API_KEY_VARIABLE,
    API_KEY_FILE_VARIABLE,
    POD_IP_VARIABLE,
    PIN_VARIABLE,
    REVISION_VARIABLE,
    TRAFFIC_VARIABLE,
)

LogLevel = Literal["debug", "info", "warning", "error"]

ROUTER_MEMORY_MIB = 2048  # what a router's pod requests by default; the router's budget follows from it
ROUTER_PROCESS_MIB = 1024  # on top of that, for each process after the first

USER_ERROR_EXIT_CODE = 2  # the cause is in `error_file`, and starting again would not help


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """Base of the launch records, which refuse unknown fields."""

    def without_defaults(self) -> dict[str, object]:
        """Returns the fields that differ from their defaults.

        msgspec's `omit_defaults` compares by identity, and so keeps most of them.
        """
        given = {}
        for field in structs.fields(self):
            default = field.default_factory() if callable(field.default_factory) else field.default
            if (value := getattr(self, field.name)) != default:
                given[field.name] = value.without_defaults() if isinstance(value, Record) else value
        return given


class Listener(Record, frozen=True, kw_only=True):
    """The address on which a process serves HTTP."""

    host: str = ""  # empty in a pod's record: the process fills it in from `POD_IP_VARIABLE`
    port: int
    descriptor: int | None = None  # an inherited socket that is already bound to host and port


class CoreShare(Record, frozen=True, kw_only=True):
    """Names the file through which a machine's workers share its cores. Each has one byte in it: "busy"."""

    board: str
    index: int


class Speculation(Record, frozen=True, kw_only=True):
    """A worker's settings for speculative decoding."""

    method: Literal["dflash", "dspark", "eagle3", "mtp", "ngram"]
    draft: str | None = None  # a hub id or an absolute folder
    block_size: int = 5
    verify: Literal["static", "adaptive"] = "static"
    attention_backend: str = "auto"


class ParallelConfig(Record, frozen=True, kw_only=True):
    """How a worker is split into ranks, and over how many nodes."""

    tp: int = 1
    ep: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1
    nodes: int = 1  # each is launched alike, and told apart by `NODE_VARIABLE`
    port: int = 0  # where the others join the leading rank; on one node, any will do

    @property
    def count(self) -> int:
        return self.tp * self.pp * self.dp * self.cp

    @property
    def per_node(self) -> int:
        return self.count // self.nodes


class ProcessLaunch(Record, frozen=True, kw_only=True):
    """The settings that workers and routers have in common."""

    listener: Listener
    drain_seconds: float = 120
    overtime_seconds: float = 0  # after the drain, for requests that no other process can take over
    error_file: str | None = None  # takes the message of a start-up error


class WorkerLaunch(ProcessLaunch, frozen=True, kw_only=True):
    """All the settings of one worker."""

    role: Role
    model: str  # a hub id or an absolute folder
    revision: str | None = None
    served_name: str | None = None  # on a cluster, where workers with several names may share routers
    aliases: list[str] = []
    chat_template: str | None = None  # the template itself, or its file
    architecture: str
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    quantization: Literal["int8", "fp8"] | None = None
    cache_dtype: Literal["fp8"] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    max_context: int | None = None  # None: the model's own limit
    page_size: int | None = None  # None: what suits the device
    kv_cache_tokens: int | None = None  # None: from the memory available
    earlier_cache_tokens: int | None = None  # in place of that default, after a restart under `up`
    max_batch_tokens: int | None = None  # None: what suits the device
    transfer_backend: str = "mooncake"
    transfer_protocol: str = "tcp"
    speculation: Speculation | None = None
    cores: CoreShare | None = None
    adapter_mib: int = DEFAULT_ADAPTER_MIB  # on each rank
    cache_rounding: bool = True
    prefix_cache: bool = True
    host_memory: int = 0  # bytes of the host tier, for all ranks together
    transfer_devices: list[str] = []  # RDMA devices; empty means all
    replay: bool = True  # off, every step runs eagerly
    pad_batches: bool = False  # as on a GPU, whatever the kernels
    ranks: ParallelConfig = ParallelConfig()
    # Where workers see each other's GPUs: the ranks of the workers before this one, and of all.
    ranks_before: int = 0
    machine_ranks: int = 0
    partner_port: int = 0  # of the other worker of a pair, on the same host


class PairLaunch(ProcessLaunch, frozen=True, kw_only=True):
    """The two workers of a paired pod. Its own listener answers the kubelet's probes."""

    prefill: WorkerLaunch
    decode: WorkerLaunch


class WorkerAddress(Record, frozen=True, kw_only=True):
    """Where a router finds one worker of a local deployment."""

    role: Role
    url: str
    name: str = ""  # as in the log of `pdserve up`


class ClusterRouting(Record, frozen=True, kw_only=True):
    """Tells a router how to discover workers through DNS on a cluster."""

    services: dict[Role, str]  # DNS names that resolve to every pod of a role, ready or not
    worker_port: int
    control_port: int  # the router's own, for probes and the operator


class Sibling(Record, frozen=True):
    """What a router's first process gives each of its others: a number, and inherited descriptors."""

    index: int
    memory: int
    messages: int
    handover: int


class RouterLaunch(ProcessLaunch, frozen=True, kw_only=True):
    """All the settings of one router."""

    served_name: str  # that the spec asks for; a worker that has a name of its own serves only that
    aliases: list[str] = []  # the same
    workers: list[WorkerAddress]  # a restarted worker comes back at the same URL
    max_queue: int = 256  # for each ready decode worker
    share_across_keys: bool = False  # whether API keys share a prefix cache
    log_level: LogLevel = "info"
    tracing_endpoint: str | None = None  # of an OTLP/HTTP collector
    memory_mib: int = ROUTER_MEMORY_MIB  # that its pod requests
    cors_origins: list[str] = []
    image_hosts: list[str] = []
    processes: int = 1
    sibling: Sibling | None = None  # None in the first process
    adapter_file: str | None = None  # under `up`: a list of `AdapterSource`, which may change
    local: bool = False  # `/workers` shows process ids
    cluster: ClusterRouting | None = None
