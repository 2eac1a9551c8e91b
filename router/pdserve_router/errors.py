"""Errors that a client reads, in OpenAI's shape."""

from pdserve_api.errors import UserError

_MOST_MESSAGE_CHARACTERS = 500  # a message may quote the request
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(UserError):
    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:_MOST_MESSAGE_CHARACTERS])
        self.status = status
        self.param = param and param[:_MOST_MESSAGE_CHARACTERS]
        self.code = code

    def body(self) -> dict[str, object]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
