"""Keeps the bytes that connections, requests and replies hold within one limit."""

from collections import defaultdict
from typing import Protocol

from pdserve_api.launch import ROUTER_PROCESS_MIB
from pdserve_router.errors import ApiError
from pdserve_router.shared import Shared

# Of the pod's memory, for what does not grow with the load: the interpreter, two tokenizers during a
# rollout, the working memory of the tokenising threads and the grammar compilers, and the allocator's slack.
_SET_ASIDE_BYTES = 1280 << 20
_SMALL_BYTES = 512 << 10  # a request that still gets in when large ones are refused
_UNREPORTED_BYTES = 256 << 10  # by which a process's use may differ from what the others see


def budget_bytes(pod_mib: int, processes: int) -> int:
    others = (processes - 1) * ROUTER_PROCESS_MIB << 20
    return max((pod_mib << 20) - _SET_ASIDE_BYTES - others, (pod_mib << 20) * 3 // 8)


class Holder(Protocol):
    """Owns an account: a request or a connection."""

    @property
    def is_stalled(self) -> bool:
        """Whether it is waiting for a client that neither sends nor reads."""

    def end(self, error: ApiError) -> None:
        """Lets go of its memory, soon."""


class Budget:
    """Refuses new work before the limit is reached, which leaves room for running replies to grow.

    If they reach it all the same, it ends the largest holder of the tenant that holds the most. A router's
    processes have one budget. Each can end only its own holders, and does so if it has over its share.
    """

    def __init__(self, limit: int, shared: Shared) -> None:
        self.limit = limit
        self.most_for_one = limit * 3 // 4
        self.used = 0  # by this process
        self.low = self.high = 0  # outside these, `used` needs `settle`
        self.accounts: set[Account] = set()
        self.spare: Account | None = None  # a cache, which makes way before anything else
        self._reported = shared.tally("bytes")
        self.share = limit // shared.processes

    @property
    def total(self) -> int:
        return self.used + self._reported.elsewhere

    def make_room(self, account: "Account", count: int) -> None:
        is_small = account.size + count <= _SMALL_BYTES
        while self.total + count > (self.limit * 7 // 8 if is_small else self.most_for_one):
            if (victim := self.spare or self._victim_for(account, count, is_small=is_small)) is None:
                raise _full()
            victim.evict(_full())

    def settle(self) -> None:
        """Ends holders until the rest fit, and tells the other processes what is in use here."""
        room = max(self.share, self.limit - self._reported.elsewhere)
        while self.used > room:
            victim = self.spare or _largest(max(self._by_tenant().values(), key=_total))
            victim.evict(self.too_large(victim.size) if victim.size > self.most_for_one else _full())
        self.report()
        self.low, self.high = self.used - _UNREPORTED_BYTES, min(room, self.used + _UNREPORTED_BYTES)

    def report(self) -> None:
        self._reported.set_own(self.used)

    def too_large(self, size: int) -> ApiError:
        return ApiError(
            f"this request needs {size >> 20} MiB of the router's memory, and one may have "
            f"{self.most_for_one >> 20} MiB; send less, stream the reply, or ask for fewer choices "
            "or logprobs",
            status=413,
            code="request_too_large",
        )

    def _victim_for(self, account: "Account", count: int, *, is_small: bool) -> "Account | None":
        """Who makes way for new work. Requests of like size never do, or under overload none would end."""
        if stalled := [each for each in self.accounts if each is not account and each.holder.is_stalled]:
            return _largest(stalled)
        tenants = self._by_tenant()
        heaviest = max(tenants.values(), key=_total)
        largest = _largest(heaviest)
        is_unfair = _total(heaviest) > 2 * (_total(tenants[account.tenant]) + count)
        is_huge = is_small and largest.size > max(_SMALL_BYTES, self.limit // 16)
        return largest if is_unfair or is_huge else None

    def _by_tenant(self) -> dict[str | None, list["Account"]]:
        tenants = defaultdict(list)
        for account in self.accounts:
            tenants[account.tenant].append(account)
        return tenants


class Account:
    """Counts one holder's bytes. Connections have no tenant, and together count as one."""

    __slots__ = ("_budget", "_error", "_is_open", "holder", "size", "tenant")

    def __init__(self, budget: Budget, holder: Holder, tenant: str | None) -> None:
        self.holder = holder
        self.tenant = tenant
        self.size = 0
        self._budget = budget
        self._is_open = True
        self._error: ApiError | None = None
        budget.accounts.add(self)

    def reserve(self, count: int) -> None:
        """Adds bytes for work that has not begun, or refuses it."""
        self.refuse_if_too_large(count)
        if self._is_open and count > 0:
            self._budget.make_room(self, count)
        self.claim(count)

    def claim(self, count: int) -> None:
        """Adds bytes for finishing work, at the cost of a larger holder if need be."""
        self.add(count)
        if self._error is not None:
            raise self._error

    def add(self, count: int) -> None:
        """Counts bytes that are already held, or with a negative count lets them go."""
        if self._is_open:
            budget = self._budget
            self.size += count
            budget.used += count
            if not budget.low <= budget.used <= budget.high:
                budget.settle()

    def refuse_if_too_large(self, count: int) -> None:
        if self.size + count > self._budget.most_for_one:
            raise self._budget.too_large(self.size + count)

    def evict(self, error: ApiError) -> None:
        self.close()
        self._error = error
        self.holder.end(error)

    def close(self) -> None:
        self._budget.accounts.discard(self)
        self._budget.used -= self.size
        self.size, self._is_open = 0, False
        self._budget.report()


def _total(accounts: list[Account]) -> int:
    return sum(account.size for account in accounts)


def _largest(accounts: list[Account]) -> Account:
    return max(accounts, key=lambda account: account.size)


def _full() -> ApiError:
    return ApiError("the router's memory for requests is in use", status=429, code="too_many_requests")
