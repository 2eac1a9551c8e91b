"""`pdserve qualify` takes a machine from its kernels to a model's score, beside the published figures."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pdserve_cli.bench import MAX_CONCURRENCY
from pdserve_cli.extras import require_worker_extra
from pdserve_cli.options import Overrides


def qualify(
    file: Annotated[Path, typer.Argument(help="The manifest, as YAML or JSON.")],
    gsm8k: Annotated[
        Path | None, typer.Option(help='GSM8K\'s test set: JSON lines with "question" and "answer".')
    ] = None,
    overrides: Overrides = None,
    published: Annotated[
        Literal["auto", "deepseek-v4.1-flash", "glm-5.2"],
        typer.Option(help="Whose figures to compare with; auto looks for the name in model.uri."),
    ] = "auto",
    requests: Annotated[int | None, typer.Option(min=1, help="Ask only the first so many questions.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=MAX_CONCURRENCY, help="Questions at once.")] = 64,
    max_tokens: Annotated[int, typer.Option(min=1, help="Most tokens in a reply, with its thinking.")] = 8192,
    output: Annotated[
        Path, typer.Option(help="The folder for results and logs. Earlier ones are kept under numbers.")
    ] = Path("qualify-results"),
) -> None:
    """Check a machine, and score a manifest on it.

    It checks each GPU, NCCL and RDMA, and then serves the manifest and asks it GSM8K. The exit code is 1 if
    a step failed, 3 if none failed but one could not run here, and otherwise 0.
    """
    require_worker_extra("qualify needs", "mooncake")
    from pdserve_cli.qualify.run import run_steps
    from pdserve_cli.qualify.scores import Exam

    exam = Exam(gsm8k, published, requests, concurrency, max_tokens)
    raise typer.Exit(run_steps(file, overrides or [], exam, output))
