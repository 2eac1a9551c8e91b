"""`pdserve train-draft` trains a DSpark draft for a model."""

import logging
import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from pdserve_api.errors import UserError
from pdserve_cli.extras import require_worker_extra

_MAX_WEIGHT = 1000


def train_draft(
    model: Annotated[str, Argument(help="The target: a Hugging Face hub id or URL, or a folder.")],
    prompts: Annotated[
        Path, Option(help='JSON lines, each with "prompt" or "messages", and optionally "source".')
    ],
    output: Annotated[Path, Option(help="The folder for the draft. An earlier one is kept in a subfolder.")],
    work: Annotated[
        Path | None, Option(help="The folder for answers and checkpoints.", show_default="OUTPUT.work")
    ] = None,
    revision: Annotated[str | None, Option(help="The hub branch, tag or commit.")] = None,
    weight: Annotated[
        list[str] | None,
        Option(metavar="SOURCE=N", help="A source's share of the answers.", show_default="1"),
    ] = None,
    answers: Annotated[int, Option(min=2, max=1_000_000, help="How many answers the target writes.")] = 3000,
    answer_tokens: Annotated[int, Option(min=8, max=1024, help="The most tokens in an answer.")] = 160,
    held_out: Annotated[int, Option(min=1, max=1000, help="Validation prompts from each source.")] = 20,
    steps: Annotated[int, Option(min=1, max=1_000_000, help="Training steps, of 6 answers each.")] = 1500,
    block_size: Annotated[int, Option(min=1, max=16, help="Tokens in a proposal.")] = 5,
    layers: Annotated[int, Option(min=1, max=8, help="The draft's layers.")] = 2,
    vocabulary: Annotated[
        int | None, Option(min=16, help="How many different tokens it can propose.", show_default="10240")
    ] = None,
    markov_rank: Annotated[
        int | None, Option(min=2, help="The Markov head's rank.", show_default="112")
    ] = None,
    threads: Annotated[int | None, Option(min=1, max=256, help="Cores to use.", show_default="all")] = None,
) -> None:
    """Train a DSpark draft on a small model's own answers. Run it again to resume."""
    weights = dict(map(_parse_weight, weight or []))
    require_worker_extra("train-draft needs")
    from pdserve_tools.training import pipeline
    from pdserve_tools.training.options import Options
    from pdserve_worker.system.cores import usable_cores

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("pdserve_tools").setLevel(logging.INFO)
    options = Options(
        model=model,
        revision=revision,
        prompts=prompts,
        output=output,
        work=work or Path(f"{output.resolve()}.work"),
        weights=weights,
        answers=answers,
        answer_tokens=answer_tokens,
        held_out=held_out,
        steps=steps,
        block_size=block_size,
        layers=layers,
        vocabulary=vocabulary,
        markov_rank=markov_rank,
        threads=threads or min(usable_cores(), 256),
    )
    try:
        pipeline.train_draft(options)
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes from the last checkpoint.", err=True)
        raise typer.Exit(130) from None


def _parse_weight(text: str) -> tuple[str, float]:
    source, _, number = text.rpartition("=")
    try:
        weight = float(number)
    except ValueError:
        weight = math.nan
    if not source or not 1 / _MAX_WEIGHT <= weight <= _MAX_WEIGHT:
        raise UserError(f"--weight {text} must be SOURCE=N, with N from {1 / _MAX_WEIGHT} to {_MAX_WEIGHT}")
    return source, weight
