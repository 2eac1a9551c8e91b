"""The error that a worker shows to its user."""


class KernelError(Exception):
    """The kernels that were asked for cannot run here. The message says why, and what to do."""
