"""Why a deployment is degraded."""


class Fault(Exception):  # noqa: N818 - most are collected, not raised
    """The `Degraded` condition's reason and message. Raised, it also stops the reconcile."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
