"""Times real models' shapes on a GPU, and prints one table of them beside the card's floors."""

import argparse
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.gpu.report import OWN, Report
from benchmarks.gpu.rows import NAMES, select, served_rows
from benchmarks.gpu.run import Plan, Run
from benchmarks.gpu.serving import TOKENIZER_FILES, Setting
from pdserve_api import UserError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "benchmarks.gpu", description=__doc__, epilog=f"rows: {', '.join(NAMES)}"
    )
    add = parser.add_argument
    add("--rows", nargs="+", action="extend", metavar="ROW", help="names or globs; by default all")
    add("--profile", action="store_true", help="also profile each row's steps by kernel")
    add(
        "--idle",
        action="store_true",
        help="also give the GPU's idle share in decode rows; needs nvidia-ml-py",
    )
    add(
        "--tokenizer", type=Path, metavar="FOLDER", help="serve with this real one, as rows with schemas must"
    )
    add("--set", action="append", default=[], metavar="PATH=VALUE", help="change a field, as in pdserve up")
    add("--disaggregated", action="store_true", help="serve with a prefill and a decode worker")
    add("--draft", action="store_true", help="serve with a static DSpark draft")
    add(
        "--variant",
        action="append",
        default=[],
        metavar="LABEL:PATH=VALUE,...",
        help="add a setting's column",
    )
    add("--peer", action="append", default=[], metavar="NAME=URL", help="add a running server's column")
    add("--checkpoint", type=Path, metavar="FOLDER", help="keep the served checkpoint here, or reuse it")
    add("--write-only", action="store_true", help="stop once --checkpoint is written")
    add("--json", type=Path, metavar="FILE", help="write the results here as they come")
    add("--tiny", action="store_true", help="use tiny models and loads, to try the benchmark itself")
    return parser


def _plan(options: argparse.Namespace) -> Plan:
    own = Setting(OWN, tuple(options.set), options.disaggregated, options.draft)
    settings, peers = [own, *map(own.varied, options.variant)], {}
    for peer in options.peer:
        name, _, url = peer.partition("=")
        if not name or not url.startswith(("http://", "https://")):
            raise UserError(f"a peer is NAME=URL, as in other=http://127.0.0.1:30000, not {peer!r}")
        peers[name] = url.rstrip("/").removesuffix("/v1")
    if len({*peers, *(setting.name for setting in settings)}) < len(options.peer) + len(settings):
        raise UserError(f"each variant and peer needs a name of its own, other than {OWN}")
    if options.write_only and not options.checkpoint:
        raise UserError("--write-only needs --checkpoint")
    rows, tokenizer = select(options.rows or ["*"]), options.tokenizer
    if tokenizer and not all((tokenizer / name).is_file() for name in TOKENIZER_FILES):
        raise UserError(f"--tokenizer needs a folder with {' and '.join(TOKENIZER_FILES)}")
    if not tokenizer and any(row.constrained for row in served_rows(rows, tiny=False).values()):
        raise UserError("rows with schemas need --tokenizer")
    return Plan(
        rows=rows,
        tokenizer=tokenizer.absolute() if tokenizer else None,
        idle=options.idle,
        settings=settings,
        peers=peers,
        checkpoint=options.checkpoint.absolute() if options.checkpoint else None,
        write_only=options.write_only,
        profile=options.profile,
        tiny=options.tiny,
    )


def main() -> int:
    plan = _plan(options := _parser().parse_args())
    report = Report(options.json, [setting.name for setting in plan.settings[1:]], list(plan.peers))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a run that is cut off still prints its table
    try:
        with ExitStack() as stack:
            Run(plan, report, stack).run()
    finally:
        if report.results:
            print(report.table(), flush=True)
    return int(report.has_errors)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
