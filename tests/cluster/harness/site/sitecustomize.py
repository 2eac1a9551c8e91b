"""Python runs this in each container. It makes a worker's steps take as long as a real model's.

The tiny model would otherwise answer at once, and the clients that keep asking would take both cores.
"""

import time
from concurrent.futures import ThreadPoolExecutor

_STEP_SECONDS = 0.01
_submit = ThreadPoolExecutor.submit


def _submit_slowly(executor, function, /, *arguments, **keywords):
    if executor._thread_name_prefix == "engine":
        _submit(executor, time.sleep, _STEP_SECONDS)
    return _submit(executor, function, *arguments, **keywords)


ThreadPoolExecutor.submit = _submit_slowly
