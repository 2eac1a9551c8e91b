"""Describes what a client asks the model to generate, in terms that every protocol shares."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pdserve_router.tenants import Sender
from pdserve_router.text.chat import Chat, JsonFormat, Pattern

TextPrompt = str | list[int]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The client's sampling settings. None means the checkpoint's default, or for `seed` a random one."""

    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Call:
    """One request for generation, after its protocol's parser has made every check that needs no model."""

    model: str | None
    prompt: Chat | list[TextPrompt]
    stream: bool = False
    n: int = 1  # choices for each prompt
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None  # 0 only scores the prompt
    default_max_tokens: int | None = None  # without `max_tokens`; None leaves it to the model
    min_tokens: int = 0
    stops: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    thinking_budget: int | None = None  # the most tokens of reasoning
    separate_reasoning: bool = True  # or else it stays in the text, with its markers
    truncate_to: int | None = None  # keeps this many of a prompt's tokens; -1: as many as fit
    keeps_start: bool = False  # of a truncated prompt, and not its end
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: bool = False
    cache_salt: str = ""
    priority: int = 0  # lower is sooner, as in vLLM
    user: str = ""  # whom the client says it acts for; it only divides the client's own share
    # These two are set by the router, never by a protocol.
    sender: Sender = field(default_factory=Sender)
    request_id: str = ""
    # These three are for text prompts. A `Chat` has its own format and writes its own special tokens.
    json_format: JsonFormat | None = None
    pattern: Pattern | None = None
    add_special_tokens: bool = False
    # What the client's protocol calls these fields, for errors that are found later.
    prompt_field: str
    max_tokens_field: str

    @property
    def tenant(self) -> str:
        return self.sender.tenant

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, Chat)

    @property
    def choices(self) -> int:
        """The number of choices in the reply: `n` for the first prompt, then `n` for the next."""
        return self.n * (1 if isinstance(self.prompt, Chat) else len(self.prompt))
