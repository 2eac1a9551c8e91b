"""`pdserve bench` loads or scores a server, and `pdserve compare` compares two GSM8K runs."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from pdserve_api.errors import UserError

MAX_CONCURRENCY = 1024  # each stream is a thread
MAX_REQUESTS = 10**6

_OWN_FIELDS = ("messages", "stream", "stream_options", "n")
_FIELDS_WITH_OPTIONS = ("model", "max_tokens", "temperature", "top_p", "seed")


def bench(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    prompts: Annotated[
        Path | None, typer.Option(help='JSON lines, each with a "prompt" or a chat\'s "messages".')
    ] = None,
    gsm8k: Annotated[
        Path | None, typer.Option(help='Score GSM8K from this file: JSON lines with "question" and "answer".')
    ] = None,
    concurrency: Annotated[
        str | None,
        typer.Option(metavar="N,N...", help="Streams at once; by default 1,2,4,8, or 8 for GSM8K."),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_REQUESTS,
            help="Requests at each concurrency; by default 4 for each stream and at least 8, or "
            "all of GSM8K's questions.",
        ),
    ] = None,
    long_prompts: Annotated[
        bool, typer.Option("--long-prompts", help="Also time long prompts: beside streams, and repeated.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(help="The model to ask; by default, the server's first.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Most tokens in a reply; by default 128, or 1024 for GSM8K.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="The top_p of each request.")] = 1,
    seed: Annotated[int, typer.Option(help="The first request's seed. Each later one adds 1.")] = 0,
    extra_body: Annotated[str, typer.Option(metavar="JSON", help="More fields for each request.")] = "{}",
    output: Annotated[
        Path, typer.Option(help="The folder for the results. Earlier ones are kept under numbers.")
    ] = Path("bench-results"),
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the GSM8K run in --output.")] = False,
) -> None:
    """Load any OpenAI-compatible server, or score it on GSM8K. The API key comes from PDSERVE_API_KEY."""
    from pdserve_api.keys import client_api_key
    from pdserve_cli.bench.gsm8k import read_questions
    from pdserve_cli.bench.gsm8k_run import run_gsm8k
    from pdserve_cli.bench.load_run import run_load
    from pdserve_cli.bench.prompts import read_prompts
    from pdserve_cli.bench.report import publish, result_files
    from pdserve_cli.bench.session import Session
    from pdserve_cli.endpoint import Endpoint
    from pdserve_cli.outputs import earlier_results

    levels = _levels(concurrency or ("8" if gsm8k else "1,2,4,8"))
    if gsm8k and (prompts or long_prompts or len(levels) > 1):
        raise UserError("--gsm8k takes one --concurrency, and neither --prompts nor --long-prompts")
    if resume and not gsm8k:
        raise UserError("only a run with --gsm8k can be resumed")
    if requests and requests < levels[-1] and not gsm8k:
        raise UserError(f"{requests} requests cannot keep {levels[-1]} streams busy; raise --requests")
    if not math.isfinite(temperature + top_p):
        raise UserError("--temperature and --top-p must be finite")
    questions, texts = read_questions(gsm8k) if gsm8k else [], read_prompts(prompts)
    body = {"max_tokens": max_tokens or (1024 if gsm8k else 128), "temperature": temperature, "top_p": top_p}
    body |= _extra_fields(extra_body)
    endpoint = Endpoint(url, client_api_key())
    session = Session(endpoint, {"model": model or endpoint.first_model()} | body, seed)
    allow_open_files(levels[-1])
    try:
        output.mkdir(parents=True, exist_ok=True)
        earlier_results(result_files(output))  # refuses other files before the run
        if gsm8k:
            report = run_gsm8k(session, questions, output, streams=levels[0], limit=requests, resume=resume)
        else:
            report = run_load(session, texts, levels, requests, long=long_prompts)
        publish(report, session, output)
    except OSError as error:
        raise UserError(f"cannot write {error.filename or output}: {error.strerror}") from None
    raise typer.Exit(0 if report.complete and not session.errors else 1)


def compare(
    first: Annotated[Path, typer.Argument(help="The --output of one `bench --gsm8k`.")],
    second: Annotated[Path, typer.Argument(help="The --output of another.")],
) -> None:
    """Compare the answers of two GSM8K runs. Exits with 1 unless all are identical."""
    from pdserve_cli.bench.comparison import compare_runs

    raise typer.Exit(0 if compare_runs(first, second) else 1)


def _levels(text: str) -> list[int]:
    try:
        levels = sorted({int(part) for part in text.replace(",", " ").split()})
    except ValueError:
        levels = []
    if not levels or levels[0] < 1 or levels[-1] > MAX_CONCURRENCY:
        raise UserError(f"--concurrency takes numbers from 1 to {MAX_CONCURRENCY}, such as 1,4,16")
    return levels


def _extra_fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise UserError('--extra-body takes a JSON object, such as \'{"reasoning_effort": "high"}\'')
    for name in fields:
        if name in _OWN_FIELDS or name in _FIELDS_WITH_OPTIONS:
            fix = f"; use --{name.replace('_', '-')}" if name in _FIELDS_WITH_OPTIONS else ""
            raise UserError(f"--extra-body cannot set {name}{fix}")
    return fields


def allow_open_files(streams: int) -> None:
    """Raises the limit of open files, whose failures would otherwise be blamed on the server."""
    import resource

    wanted, (soft, hard) = streams + 64, resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < wanted:
        raise UserError(f"{streams} streams need {wanted} open files, and the limit is {hard}")
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
