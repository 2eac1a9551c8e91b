"""Formats commands for the user to paste."""

import shlex
import sys
from pathlib import Path


def command_line(*arguments: str) -> str:
    # From a virtual environment that is not activated, the bare name would not be found.
    program = sys.argv[0] if Path(sys.argv[0]).name == "pdserve" else "pdserve"
    return shlex.join([program, *arguments])
