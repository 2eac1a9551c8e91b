"""The memory of all pages, and typed views of it."""

import torch
from torch import Tensor

from pdserve_api._layout import Component, StateLayout

_NOT_A_NUMBER = 0xFF  # in every float format


class Pool:
    def __init__(self, layout: StateLayout, pages: int, device: torch.device) -> None:
        self.layout = layout
        self.pages = pages
        self.page_tokens = layout.page_tokens
        # Left uninitialised, so that on a CPU a page costs nothing until it is used.
        self.memory = torch.empty(pages, layout.page_bytes, dtype=torch.uint8, device=device)
        self._views = {
            component: self._view(component, offset)
            for component, offset in zip(layout.components, layout.offsets(), strict=False)
        }

    @property
    def tokens(self) -> int:
        return self.pages * self.page_tokens

    def __getitem__(self, component: Component) -> Tensor:
        """`[pages, heads, rows, width]`."""
        return self._views[component]

    def poison(self, pages: list[int]) -> None:
        """Makes any read of these pages show in the output."""
        self.memory[pages] = _NOT_A_NUMBER

    def _view(self, component: Component, offset: int) -> Tensor:
        raw = self.memory[:, offset : offset + component.bytes_for(self.page_tokens)]
        values = raw.view(getattr(torch, component.row_format))
        return values.view(self.pages, component.heads, -1, component.width)
