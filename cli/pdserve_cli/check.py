"""`pdserve check` validates manifests offline."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from pdserve_api.errors import UserError
from pdserve_cli.options import Overrides


def check(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Manifests, as YAML or JSON. - is standard input.")
    ],
    overrides: Overrides = None,
) -> None:
    """Check manifests against every rule, offline. Exits with 1 if any is refused.

    It lists every broken rule, and needs neither torch nor a network.
    """
    all_passed = True
    for file in files:
        for passed, report in _results(file, overrides or []):
            print(report)
            all_passed &= passed
    raise typer.Exit(0 if all_passed else 1)


def _results(file: Path, overrides: list[str]) -> Iterator[tuple[bool, str]]:
    from pdserve_api.manifest import ManifestError, admit, deployment_documents, source_name
    from pdserve_cli.sources import check_offline

    try:
        documents = deployment_documents(file)
    except UserError as error:
        yield False, str(error)
        return
    for number, document in enumerate(documents, start=1):
        source = source_name(file) + (f" (deployment {number})" if len(documents) > 1 else "")
        try:
            check_offline(admit(document, overrides, source=source).spec, file.absolute().parent)
        except ManifestError as error:
            yield False, str(error)
        except UserError as error:
            yield False, f"{source} is refused: {error}"
        else:
            yield True, f"{source}: ok"
