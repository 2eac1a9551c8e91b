"""Measures throughput and latency at each concurrency."""

from collections.abc import Sequence

from pdserve_api.prompts import Prompt
from pdserve_cli.bench.counters import VllmAcceptance
from pdserve_cli.bench.plot import Panel
from pdserve_cli.bench.report import Report, number
from pdserve_cli.bench.session import ServerLostError, Session
from pdserve_cli.bench.workloads import Figures, closed_loop, mixed, repeated_prefix, take

_COLUMNS = {
    "requests": "requests",
    "errors": "errors",
    "tokens_per_s": "tokens/s",
    "ttft_p50_ms": "first token\np50, ms",
    "ttft_p99_ms": "first token\np99, ms",
    "per_token_p50_ms": "per token\np50, ms",
    "stall_p99_ms": "stall\np99, ms",
    "acceptance_length": "accept.\nlength",
}
_LONG_NOTES = {
    "long": "beside 4 streams",
    "cold": "alone, the first time",
    "warm": "alone, repeated with another question",
}


def run_load(
    session: Session, prompts: Sequence[Prompt], levels: Sequence[int], requests: int | None, *, long: bool
) -> Report:
    session.warm_up()
    rows: dict[str, Figures] = {}
    report, sent = Report(figures={"runs": rows}), 0
    try:
        for streams in levels:
            count, vllm = requests or max(8, 4 * streams), VllmAcceptance(session.endpoint)
            with session.stage(f"concurrency {streams}", count, streams=streams) as client:
                own = take(prompts, sent, sent + count)
                figures = closed_loop(client, own, streams, seed=session.seed + sent)
            rows[str(streams)] = {"concurrency": streams} | vllm.since_start() | figures
            sent += count
        if long:
            with session.stage("mixed", None, streams=5) as client:
                rows["mixed"] = mixed(client, prompts)
            with session.stage("prefix", 6, streams=1) as client:
                rows["prefix"] = repeated_prefix(client, prompts)
    except (ServerLostError, KeyboardInterrupt) as error:
        report.complete = False
        report.notes.append(f"The run is incomplete: {str(error) or 'interrupted'}")
    if sent > len(prompts):
        report.notes.append(
            f"{sent} requests shared {len(prompts)} prompts, which favours a prefix cache; see --prompts."
        )
    _describe(report, rows)
    return report


def _describe(report: Report, rows: dict[str, Figures]) -> None:
    columns = [key for key in _COLUMNS if any(key in row for row in rows.values())]
    report.rows = [["streams", *(_COLUMNS[key] for key in columns)]]
    for name, row in rows.items():
        report.rows.append([name, *(number(row[key]) if key in row else "" for key in columns)])
        report.notes += [
            f"First token of a prompt of {row[f'{kind}_prompt_tokens']:,.0f} tokens, {when}: "
            f"{number(row[f'{kind}_ttft_ms'])} ms"
            for kind, when in _LONG_NOTES.items()
            if f"{kind}_ttft_ms" in row
        ]

    def line(key: str) -> list[tuple[float, float]]:
        return [(row["concurrency"], row[key]) for row in rows.values() if {"concurrency", key} <= row.keys()]

    report.panels = [Panel("Output tokens per second", "concurrency", {"all": line("tokens_per_s")})]
    for title, name in (("Time to the first token, ms", "ttft"), ("Time per later token, ms", "per_token")):
        lines = {percentile: line(f"{name}_{percentile}_ms") for percentile in ("p50", "p99")}
        report.panels.append(Panel(title, "concurrency", lines))
