"""The reference workloads: fixed settings of those that `pdserve bench` runs."""

from collections.abc import Callable

from pdserve_api.prompts import Prompt
from pdserve_cli.bench.client import Client
from pdserve_cli.bench.workloads import Figures, closed_loop, mixed, repeated_prefix, take

Workload = Callable[[Client, list[Prompt]], Figures]

SPEED: dict[str, Workload] = {
    "single": lambda client, prompts: closed_loop(client, take(prompts, 0, 8), streams=1),
    "batch": lambda client, prompts: closed_loop(client, take(prompts, 8, 40), streams=8),
    "mixed": mixed,
    "prefix": repeated_prefix,
}
ACCEPTANCE: dict[str, Workload] = {
    "greedy": lambda client, prompts: closed_loop(client, prompts, streams=8),
    "sampled": lambda client, prompts: closed_loop(client, prompts, streams=8, temperature=0.7, top_p=0.9),
}
