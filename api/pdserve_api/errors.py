"""The error that users are meant to read."""


class UserError(Exception):
    """An error that the user can fix. It is shown as one message, without a traceback."""
