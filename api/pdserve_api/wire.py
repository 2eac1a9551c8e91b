"""Messages between the router and workers, and between decode and prefill.

Each pair of processes shares one WebSocket, a *link*, that carries MessagePack frames in order. So a
cancel cannot overtake its call, a message cannot outlive the two incarnations that opened the link,
and closing a link cancels all the work that was started on it.
"""

from array import array
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct, structs

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.identity import Compatibility, ModelIdentity
from pdserve_api.image_processors import ImageProcessor, ImageSpan
from pdserve_api.layout import StateLayout
from pdserve_api.worker_load import WorkerLoad

# Raise it in the first change, after a release, to a message or to what one means, such as how a
# fingerprint is taken. It is in every path, so processes of two versions never link, and the operator
# runs routers for each version until its workers have left.
WIRE_VERSION = 3
WIRE_PREFIX = f"/wire/{WIRE_VERSION}"
TOKEN_BYTES = 4  # when packed, as int32
ROUTER_LINK_PATH = f"{WIRE_PREFIX}/router"
PEER_LINK_PATH = f"{WIRE_PREFIX}/peer"
TOKENIZER_PATH = f"{WIRE_PREFIX}/tokenizer"
WIRE_VERSION_HEADER = "Pdserve-Wire-Version"  # a worker's own, when it refuses a link of another version

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 10.0  # a link that is quiet for this long has failed
MAX_FRAME_BYTES = 64 * 2**20
IMAGE_PIECE_BYTES = 2**20
MAX_TOP_LOGPROBS = 20
MAX_PROMPT_LOGPROBS = 2**21  # prompt tokens times (1 + alternatives); they must fit in one frame
GREEDY_BELOW = 1e-5  # dividing logits by a lower temperature would overflow

Role = Literal["prefill", "decode", "colocated"]
WorkerState = Literal["ready", "draining"]


class Sampling(Struct, frozen=True, kw_only=True):
    """A request's sampling parameters."""

    seed: int  # 0 <= seed < 2**64
    choice: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over prompt and output
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0  # over the output
    logit_bias: dict[int, float] = {}


class Request(Struct, frozen=True, kw_only=True):
    """All that a worker needs to start or resume a request. It travels whole every time."""

    id: str
    client_id: str = ""  # the `X-Request-Id` of its reply, for logs
    arrived: float  # Unix time at the router; it orders requests, and is the same for all choices of one
    model: ModelIdentity
    adapter: str = ""  # the fingerprint of its LoRA adapter, if it has one
    revision: str = ""  # that the router prefers for it
    prompt: list[int]
    images: list[ImageSpan] = []  # in the prompt's order; the router keeps their files
    emitted: list[int] = []  # the last of these is the boundary token, which has no KV yet
    max_tokens: int  # counts `emitted` too
    sampling: Sampling
    stop_token_ids: list[int] = []  # such a token is emitted, and ends the request
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: bool = False  # also for each prompt token but the first; `max_tokens` is still 1 or more
    min_tokens: int = 0  # no stop token is sampled before this many
    grammar: str | None = None  # in llguidance's format; the output must match it
    cache_salt: str = ""  # only requests with equal salts share a cached prefix
    # Workers are shared between tenants, then a tenant's addresses, then an address's users. All are digests.
    tenant: str = ""
    address: str = ""
    user: str = ""
    tenant_priority: int = 0  # higher is sooner
    priority: int = 0  # within the tenant; lower is sooner, as in vLLM


class Logprobs(Struct, frozen=True, array_like=True):
    """One token's logprobs, from the model's distribution before penalties, bias and temperature."""

    chosen: float
    top_ids: list[int]
    top_values: list[float]


class GenerationDefaults(Struct, frozen=True, kw_only=True):
    """The sampling defaults of a checkpoint's `generation_config.json`."""

    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    max_new_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None


class TokenizerFiles(Struct, frozen=True, kw_only=True):
    """The body of a worker's `TOKENIZER_PATH`."""

    fingerprint: str  # equals `ModelIdentity.tokenizer`
    tokenizer_json: str
    chat_template: str | None
    special_tokens: dict[str, str]  # template variables, such as `bos_token`
    eos_token_ids: list[int]
    architecture: str = ""  # some families' chats are encoded by the router itself, with no template
    generation_defaults: GenerationDefaults = GenerationDefaults()
    overrides_format: bool = False  # the template is the manifest's, and counts for those families too


class WorkerInfo(Struct, frozen=True, kw_only=True):
    """Describes a worker to a router or a peer."""

    role: Role
    pid: int
    pod: str = ""  # on a cluster, for logs
    revision: str = ""  # the deployment's, on a cluster; workers pair only within one
    partner_port: int = 0  # if set, it pairs only with the worker on this port of its host
    incarnation: str  # names this run of the process; a restarted container has the same pid
    compatibility: Compatibility
    vocab_size: int
    max_context: int
    pool_tokens: int
    prefix_tokens: int = 0  # about how many its prefix cache can keep
    needs_snapshots: bool = False  # it reuses pages only up to one that has a snapshot
    image_processor: ImageProcessor | None = None  # None: it takes only text
    served_name: str | None = None  # the name that its weights were given; None: the router's own
    aliases: list[str] = []
    commit: str | None = None  # on the hub, of the model; None for a folder
    draft_commit: str | None = None


# Router to worker.


def packed(tokens: list[int]) -> bytes:
    return array("i", tokens).tobytes()


class Dispatch(Struct, frozen=True, kw_only=True):
    """Carries a request. Its prompt comes packed and hashed, since a worker reads it between two steps."""

    attempt: int  # names this dispatch; never reused on a link
    request: Request  # without its prompt
    prompt: bytes
    page_keys: list[bytes] = []  # as far as the sender has hashed them

    def __post_init__(self) -> None:
        if len(self.prompt) % TOKEN_BYTES:
            raise ValueError("the prompt is not whole tokens")

    def whole_request(self) -> Request:
        return structs.replace(self.request, prompt=memoryview(self.prompt).cast("i").tolist())


class Generate(Dispatch, tag=True, frozen=True, kw_only=True):
    """Asks a decode or colocated worker to start or resume a request."""

    prefill_url: str | None  # None for a colocated worker

    @classmethod
    def of(
        cls,
        attempt: int,
        request: Request,
        prefill_url: str | None,
        prompt: bytes | None = None,
        page_keys: Sequence[bytes] = (),
    ) -> Self:
        """`prompt` is the request's own, if the caller has packed it already."""
        return cls(
            attempt=attempt,
            request=structs.replace(request, prompt=[]),
            prompt=packed(request.prompt) if prompt is None else prompt,
            page_keys=list(page_keys),
            prefill_url=prefill_url,
        )


class Cancel(Struct, tag=True, frozen=True):
    """Ends an attempt, on either kind of link. Unknown attempts are ignored."""

    attempt: int


class WantAdapters(Struct, tag=True, frozen=True):
    """Lists all the adapters that this router needs of a worker, in place of its last list."""

    sources: list[AdapterSource]


class ImagePiece(Struct, tag=True, frozen=True):
    """Answers `WantImage`. A router that does not have the file stays silent."""

    digest: bytes
    start: int
    data: bytes
    is_last: bool


# Worker to router. The first message is `Hello`; a prefill worker sends no outputs.


class Hello(Struct, tag=True, frozen=True):
    """Introduces a worker to a router."""

    info: WorkerInfo
    state: WorkerState


class Heartbeat(Struct, tag=True, frozen=True):
    """Keeps a link alive, in both directions. A worker also sends one as soon as its state changes."""

    state: WorkerState = "ready"
    requests: int = 0  # decode to prefill: requests that may still need that prefill worker
    kv_usage: float = 0.0  # worker to router
    load: WorkerLoad | None = None  # the same
    is_overdue: bool = False  # worker to router: its drain is over, so move what can be moved


class KeyChanges(Struct, frozen=True, array_like=True):
    """Digests of cache keys, as in `page_keys.py`."""

    held: list[int]
    dropped: list[int]


class CacheChanges(Struct, tag=True, frozen=True):
    """Tells a router what the prefix cache has gained and lost. A link's first has all that it holds."""

    pages: KeyChanges
    snapshots: KeyChanges


class AdapterState(Struct, frozen=True):
    """Says what became of one source. It is still loading if it has neither of the last two fields."""

    source: AdapterSource
    loaded: AdapterSource | None = None  # the source, with its pin
    problem: str = ""


class AdapterStates(Struct, tag=True, frozen=True):
    """Answers `WantAdapters`, and comes again with each change."""

    states: list[AdapterState]


class WantImage(Struct, tag=True, frozen=True):
    """Asks for an image's file from a byte on. Only a worker that computes prompts does."""

    digest: bytes
    start: int


class FillReport(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Reports how a request's KV was computed and transferred, at its start or on a resume."""

    cached_tokens: int = 0  # that the prefix cache spared from being computed
    queue_seconds: float = 0.0  # waiting for pages, on either worker
    prefill_seconds: float = 0.0
    transfer_seconds: float = 0.0  # it overlaps with prefill
    retractions: int = 0  # since the previous report
    prompt_logprobs: list[Logprobs] | None = None  # if asked for, and the request had emitted nothing


class Output(Struct, frozen=True, array_like=True):
    """The tokens that one step emitted for one request.

    Each carries statistics, since a stop string or a lost worker can make any of them the last.
    """

    attempt: int
    tokens: list[int]
    logprobs: list[Logprobs] | None  # one for each token
    finish: Literal["stop", "length"] | None
    proposed: int = 0  # drafted tokens that this step verified; it accepted all of `tokens` but one
    seconds: float = 0.0  # since the previous output or the fill
    fill: FillReport | None = None  # on the first output after each fill


class Outputs(Struct, tag=True, frozen=True):
    """Everything that one step emitted for this router."""

    items: list[Output]


ReturnCause = Literal[
    "invalid",  # no worker with this model and these limits could serve it
    "draining",  # the decode worker is leaving
    "adapter_missing",  # the decode worker has just dropped the request's adapter
    "prefill_lost",  # the prefill worker died, fell silent or failed a transfer while it had the request
    "prefill_unavailable",  # it could not be reached, or refused the handshake
]


class Returned(Struct, tag=True, frozen=True):
    """Ends an attempt early, after all of its outputs. Unless it is invalid, it can resume elsewhere."""

    attempt: int
    cause: ReturnCause
    detail: str


# Between decode and prefill. Decode opens the link, and each side starts with `PeerHello`. Then come
# prefill's `Outboxes`, decode's `OpenInbox`, and prefill's `Connected`.


class Region(Struct, frozen=True):
    """A range of a rank's pool: where it starts, and how many pages or slots it holds."""

    offset: int
    units: int


class Outbox(Struct, frozen=True):
    """Describes one prefill rank to the decode ranks, which pull from its pool if they can map it."""

    layout: StateLayout
    pool: bytes | None = None  # a handle to it


class Inbox(Struct, frozen=True, kw_only=True):
    """Says where prefill writes one decode rank's KV. It closes with the link, to fence off late writes."""

    endpoint: str  # it holds the link's key
    group: int  # of DP attention
    layout: StateLayout  # this rank's own
    pages: Region
    slots: Region


class PeerHello(Struct, tag=True, frozen=True):
    """Introduces a worker to a worker of the other role."""

    info: WorkerInfo


class Refused(Struct, tag=True, frozen=True):
    """Prefill's answer to an incompatible `PeerHello`."""

    differences: list[str]


class Outboxes(Struct, tag=True, frozen=True):
    """Follows the handshake, so only a compatible peer gets the handles."""

    outboxes: list[Outbox]


class Connected(Struct, tag=True, frozen=True):
    """Says that every prefill rank has reached its inboxes."""


class OpenInbox(Struct, tag=True, frozen=True):
    """Gives prefill the addresses to write to.

    It follows the handshake, so only a compatible peer learns them.
    """

    inboxes: list[Inbox]


class Fill(Dispatch, tag=True, frozen=True, kw_only=True):
    """Asks prefill to compute a request's KV, and to write it into decode's pages."""

    held: int = 0  # leading pages that decode has cached; they are neither named nor sent
    pages: list[int]  # decode's others, reserved until `Filled` or `Dropped` arrives or the inbox is closed
    slot: int  # the same
    group: int = 0  # whose ranks hold them


class Filled(Struct, tag=True, frozen=True, kw_only=True):
    """Tells decode that a request's KV has arrived, with its first token."""

    attempt: int
    bytes_written: int
    token: int | None  # None on a resume: the boundary token is never sampled again
    logprobs: Logprobs | None
    fault: str | None = None  # the token is void, and the request cannot go on
    report: FillReport = FillReport()


class Dropped(Struct, tag=True, frozen=True):
    """Tells decode that prefill gave up or was cancelled. Every write has landed, and none will follow."""

    attempt: int
    detail: str
    cause: ReturnCause = "prefill_unavailable"


ToWorker = Generate | Cancel | WantAdapters | ImagePiece | Heartbeat
ToRouter = Hello | Heartbeat | CacheChanges | Outputs | Returned | AdapterStates | WantImage
ToPrefill = PeerHello | OpenInbox | Fill | Cancel | Heartbeat
ToDecode = PeerHello | Refused | Outboxes | Connected | Filled | Dropped | Heartbeat
