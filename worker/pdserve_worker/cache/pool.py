"""Allocates the memory of all pages and state slots, and gives typed views of it."""

from typing import Protocol

import torch
from torch import Tensor

from pdserve_api.layout import Component, StateLayout
from pdserve_kernels.cpu.memory import map_huge_pages
from pdserve_worker.sequence import SlotCopy

_NOT_A_NUMBER = 0xFF  # in every float format, and in the scales of every packed one


class StateLocation(Protocol):
    """Says where one request's state lies, on this worker or on its peer."""

    @property
    def pages(self) -> list[int]: ...

    @property
    def slot(self) -> int: ...


class StatePool:
    """The memory of all pages, or of all slots. One extra unit, the scratch, takes padding's writes."""

    def __init__(self, memory: Tensor, *, request_scoped: bool) -> None:
        self.memory = memory  # [units + 1, bytes]
        self.request_scoped = request_scoped
        self.units = self.scratch = len(memory) - 1
        self.unit_bytes = memory.shape[1]

    def transfer_indices(self, location: StateLocation, pages: slice, *, last: bool) -> list[int]:
        """The units that travel once `pages` are finished. A slot changes until the last chunk."""
        if self.request_scoped:
            return [location.slot] if last else []  # even if it is empty here: another stage's may not be
        return location.pages[pages]

    def view(self, component: Component, offset: int, page_tokens: int) -> Tensor:
        size, rows = component.head_bytes(page_tokens), component.rows_for(page_tokens)
        heads = self.memory[:, offset : offset + component.heads * size].view(-1, component.heads, size)
        raw = heads[..., : rows * component.row_bytes]
        values = raw if component.packed_bytes else raw.view(getattr(torch, component.row_format))
        return values.view(len(raw), component.heads, rows, -1)


class Pool:
    """One rank's KV cache: its pages and its state slots, in one allocation."""

    def __init__(self, layout: StateLayout, pages: int, device: torch.device, slots: int = 1) -> None:
        self.layout = layout
        self.pages = pages
        self.page_tokens = layout.page_tokens
        sizes = [(pages + 1) * layout.page_bytes, (slots + 1) * layout.slot_bytes]
        # One block, for a transfer engine to register. On a CPU a page costs nothing until it is used.
        self.memory = _allocate(sum(sizes), device)
        for_pages, for_slots = self.memory.split_with_sizes(sizes)
        self.paged = StatePool(for_pages.view(pages + 1, layout.page_bytes), request_scoped=False)
        self.requests = StatePool(for_slots.view(slots + 1, layout.slot_bytes), request_scoped=True)
        self.states = (self.paged, self.requests)  # in the order in which they travel
        self.is_poisoned = False
        self._views = {
            component: state.view(component, offset, self.page_tokens)
            for state in self.states
            for component, offset in zip(
                layout.scoped(request=state.request_scoped),
                layout.offsets(request=state.request_scoped),
                strict=False,
            )
        }

    @property
    def tokens(self) -> int:
        return self.pages * self.page_tokens

    def __getitem__(self, component: Component) -> Tensor:
        """`[pages or slots, heads, rows, width]`. A packed format's rows are bytes."""
        return self._views[component]

    def clear(self, slot: int) -> None:
        """A slot travels whole, so it must keep nothing of its last request."""
        if self.requests.unit_bytes:
            self.requests.memory[slot].fill_(_NOT_A_NUMBER if self.is_poisoned else 0)

    def copy_slots(self, copies: list[SlotCopy]) -> None:
        for _, source, target in copies:
            self.requests.memory[target].copy_(self.requests.memory[source])

    def poison_all(self) -> None:
        """From now on a cleared slot is poisoned too: no row of a ring is read before it is written."""
        self.is_poisoned = True
        self.memory.fill_(_NOT_A_NUMBER)

    def poison(self, pages: list[int], slots: list[int]) -> None:
        """Makes any read of this state show in the output."""
        for state, units in zip(self.states, (pages, slots), strict=True):
            if units:
                state.memory[units] = _NOT_A_NUMBER


def _allocate(size: int, device: torch.device) -> Tensor:
    """Attention reads a few kilobytes of each page, so on small pages it would mostly miss the TLB."""
    if device.type == "cpu" and size:
        return torch.frombuffer(map_huge_pages(size), dtype=torch.uint8, count=size)
    return torch.empty(size, dtype=torch.uint8, device=device)
