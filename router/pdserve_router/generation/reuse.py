"""Counts the memo of tokens and grammars in the router's budget."""

from pdserve_router.budget import Account, Budget
from pdserve_router.errors import ApiError
from pdserve_router.text.memo import Memo, Shelf

_SHARE_OF_BUDGET = 8  # an eighth


class Reuse:
    """Holds the memo. It is the first to make way when requests need the memory."""

    is_stalled = False

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._memo = Memo(budget.share // _SHARE_OF_BUDGET)

    def shelf(self, salt: str) -> Shelf:
        """Those who may share cached prefixes may share these too."""
        return Shelf(self._memo).within(salt)

    def settle(self) -> None:
        """Counts what threads have added since the last call."""
        if (account := self._budget.spare) is None and self._memo.size:
            account = self._budget.spare = Account(self._budget, self, None)
        if account is not None:
            account.add(self._memo.size - account.size)

    def end(self, error: ApiError) -> None:
        self._budget.spare = None
        self._memo.clear()
