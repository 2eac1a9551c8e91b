"""`python -m benchmarks.autoscaling`: GPU hours and targets met on simulated days.

The fixed fleet and KEDA's settings are chosen for each day with hindsight. The operator has its defaults.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from benchmarks.autoscaling.days import Day, draw_day
from benchmarks.autoscaling.fleet import Fleet, Result
from benchmarks.autoscaling.policies import MAX_GPUS, Fixed, Keda, Operator
from pdserve_api.spec import ROLES, RoleName

Setting = TypeVar("Setting")
Row = tuple[str, Result]

_GOAL = 0.95
_REPORTED_SEEDS = (101, 102, 103)  # the decision's constants were chosen on seeds below 100
_AT_MIDNIGHT: dict[RoleName, int] = {"prefill": 2, "decode": 2}
# Each goes from the cheapest setting to the most generous.
_KV_THRESHOLDS = (0.7, 0.6, 0.55, 0.5, 0.45, 0.4, 0.35, 0.3)
_QUEUE_THRESHOLDS = (2, 1, 0.5, 0.25, 0.1, 0.05)
_PREFILL_FLOORS = range(2, 7)


def _frontier(
    prefills: Sequence[Setting], decodes: Sequence[Setting], run: Callable[[Setting, Setting], Row | None]
) -> Iterator[Row]:
    """For ever cheaper prefill settings, yields the cheapest decode setting that still reaches the goal."""
    left = list(decodes)
    for prefill in reversed(prefills):
        while left and (row := run(prefill, left[0])) is None:
            del left[0]
        if left and row:
            yield row


def _rows(day: Day, start_seconds: int) -> Iterator[Row]:
    def fixed(prefill: int, decode: int) -> Row | None:
        result = Fleet(day, start_seconds).run(Fixed(), {"prefill": prefill, "decode": decode}, _GOAL)
        return result and (f"best fixed fleet: {prefill} prefill, {decode} decode", result)

    def keda(queue: float, floor: float, kv: float) -> Row | None:
        least: dict[RoleName, int] = {"prefill": int(floor), "decode": 1}
        policy = Keda({"prefill": queue, "decode": kv}, least, dict.fromkeys(ROLES, MAX_GPUS // 2))
        result = Fleet(day, start_seconds).run(policy, _AT_MIDNIGHT, _GOAL)
        return result and (f"best KEDA: thresholds {queue} and {kv}, at least {floor} prefill", result)

    def cheapest(rows: list[Row]) -> list[Row]:
        return sorted(rows, key=lambda row: row[1].gpu_hours)[:1]

    example = Keda({"prefill": 2, "decode": 0.7}, dict.fromkeys(ROLES, 1), {"prefill": 4, "decode": 8})
    for name, policy in (("autoscaling", Operator()), ("KEDA example", example)):
        if result := Fleet(day, start_seconds).run(policy, _AT_MIDNIGHT):
            yield name, result
    yield from cheapest(list(_frontier(range(2, 8), range(3, 16), fixed)))
    tuned = list(_frontier(_QUEUE_THRESHOLDS, _KV_THRESHOLDS, lambda queue, kv: keda(queue, 1, kv)))
    for queue in (8, 2):
        tuned += _frontier(_PREFILL_FLOORS, _KV_THRESHOLDS, partial(keda, queue))
    yield from cheapest(tuned)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=_REPORTED_SEEDS, help="one day for each")
    parser.add_argument("--start-seconds", type=int, default=120, help="that a worker takes to start")
    options = parser.parse_args()
    print(
        "| simulated day | policy | within targets | GPU hours | changes | reversals |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for seed in options.seeds:
        for name, each in _rows(draw_day(seed), options.start_seconds):
            cells = (seed, name, f"{each.met:.1%}", f"{each.gpu_hours:.0f}", each.changes, each.reversals)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
