"""Selects a worker's device, and synchronises the host and the streams with it."""

import torch

from pdserve_api.errors import UserError


def select_device(wanted: str, index: int = 0, first: int = 0) -> torch.device:
    """`index` counts a worker's ranks on this machine, and `first` those of the workers before it.

    Workers share GPUs when there are too few. One worker's ranks cannot, as NCCL refuses that.
    """
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = (
            "torch finds no GPU; check the driver, and on a cluster the role's resources.limits"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} is built without CUDA; use the CUDA image or build"
        )
        raise UserError(f"device is cuda, but {cause}. Or set device: auto or cpu")
    if index >= (count := torch.cuda.device_count()):
        raise UserError(f"each rank needs a GPU of its own, but {index + 1} ranks here have only {count}")
    return torch.device("cuda", (first + index) % count)


def sharers(device: torch.device, ranks: int) -> int:
    """How many of this machine's `ranks` `select_device` puts on `device`."""
    return max(1, len(range(device.index, ranks, torch.cuda.device_count())))


def use_device(device: torch.device) -> None:
    """Each thread has its own current GPU, which NCCL and the transfer engines assume."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def use_own_stream(device: torch.device) -> None:
    """Keeps steps off the default stream, where a library's copies would queue behind them."""
    use_device(device)
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device))


def follow_default_stream(device: torch.device) -> None:
    """A copy from pageable memory may return before its bytes have reached the device."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).wait_stream(torch.cuda.default_stream(device))


def wait_for(device: torch.device) -> None:
    """Returns when all that this thread has queued on the device has ended."""
    if device.type == "cuda":
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(device))
        event.synchronize()
