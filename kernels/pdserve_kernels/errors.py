"""The error raised when the chosen kernels cannot run."""


class KernelError(Exception):
    """The kernels that were asked for cannot run here. The message says why, and what to do."""
