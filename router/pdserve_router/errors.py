"""Defines the error that a client is shown. Each protocol renders it in its own shape."""

from pdserve_api.errors import UserError

_MAX_MESSAGE_CHARACTERS = 500  # a message may quote the request


class ApiError(UserError):
    """Refuses a request, with an HTTP status and, in `param`, the client's field that is at fault."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE_CHARACTERS])
        self.status = status
        self.param = param and param[:_MAX_MESSAGE_CHARACTERS]
        self.code = code


class ContextOverflowError(ApiError):
    """Refuses a prompt that does not fit. LiteLLM and LangChain know it by these phrases."""

    def __init__(
        self, max_length: int, detail: str, param: str | None = None, tokens: int | None = None
    ) -> None:
        super().__init__(
            f"This model's maximum context length is {max_length} tokens, and the prompt is too long: "
            f"{detail}",
            param=param,
            code="context_length_exceeded",
        )
        self.max_length = max_length
        self.detail = detail
        self.tokens = tokens  # of the prompt, if it was tokenised to its end
