"""Makes room for a command's results, so that no file of the user's is ever overwritten."""

import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from pdserve_api.errors import UserError
from pdserve_api.files import read_bytes

SVG_START = b'<svg xmlns="http://www.w3.org/2000/svg" '


def earlier_results(starts: Mapping[Path, bytes]) -> list[Path]:
    """Returns the files that an earlier run wrote, known by how each starts. Any other file is refused."""
    found = [path for path in starts if path.is_file() and path.stat().st_size]
    for path in found:
        if read_bytes(path, len(starts[path])) != starts[path]:
            raise UserError(f"{path} exists, and this command did not write it; move it, or write elsewhere")
    return found


def make_room(starts: Mapping[Path, bytes]) -> None:
    """Renames an earlier run's files with the first free number, as `results.json` to `results.1.json`."""
    earlier = earlier_results(starts)
    for number in itertools.count(1):
        names = {path: path.with_name(f"{path.stem}.{number}{path.suffix}") for path in starts}
        if not any(map(os.path.lexists, names.values())):
            break
    for path in earlier:
        path.rename(names[path])
        print(f"The earlier {path} is now {names[path].name}", file=sys.stderr)
