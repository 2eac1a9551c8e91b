"""Defines the problems that make a deployment degraded."""


class Problem(Exception):  # noqa: N818 - most are collected, not raised
    """A reason and a message for the `Degraded` condition. Raised, it also stops the reconcile."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
