"""Starts the operator: `python -m pdserve_operator`."""

import gc
import logging
import os
import sys

from pdserve_api.signals import exit_on_sigterm

if __name__ == "__main__":
    exit_on_sigterm()  # before the imports, which take a while

import uvloop

from pdserve_api.errors import UserError
from pdserve_api.launch import USER_ERROR_EXIT_CODE
from pdserve_operator.server import serve
from pdserve_operator.settings import read_settings

_ALLOCATIONS_PER_COLLECTION = 10_000


def _main() -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for name in ("kopf", "aiohttp.access"):  # each would log every event or review
        logging.getLogger(name).setLevel(logging.WARNING)
    # To kopf, a refused manifest is an error of ours.
    logging.getLogger("kopf.objects").addFilter(lambda record: " is refused:" not in record.getMessage())
    # A full collection pauses admission. These make it skip the imports' objects, and come seldom.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        uvloop.run(serve(read_settings(os.environ)))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return USER_ERROR_EXIT_CODE
    return 0


if __name__ == "__main__":
    sys.exit(_main())
