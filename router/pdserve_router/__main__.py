"""`python -m pdserve_router`."""

import os
import sys

from pdserve_api.signals import exit_on_sigterm

if __name__ == "__main__":
    exit_on_sigterm()  # before the imports, which take a while

from pdserve_api.launch import RouterLaunch
from pdserve_api.process import run_process
from pdserve_router.json_log import JsonFormatter
from pdserve_router.server import serve

if __name__ == "__main__":
    # Prompts are tokenised one by one, so the library's thread pool would only take cores from the model.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sys.exit(run_process(RouterLaunch, serve, JsonFormatter()))
