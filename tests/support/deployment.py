"""Runs the real `pdserve up` for a test, and checks that it leaves nothing behind."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from collections import Counter

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

PDSERVE = (sys.executable, "-m", "pdserve_cli")
IDLE_GAUGES = ("pdserve_requests_running", "pdserve_requests_waiting", "pdserve_kv_usage_ratio")

_TIMEOUT_SECONDS = 180  # generous, since a busy machine must not fail a test
_MARK_VARIABLE = "PDSERVE_TEST_DEPLOYMENT"  # inherited, so it finds even orphaned processes
_KEY_VARIABLES = ("PDSERVE_API_KEY", "PDSERVE_API_KEY_FILE", "PDSERVE_INTERNAL_SECRET_FILE")
_READY = re.compile(r"^Ready at (http://\S+)/v1", re.MULTILINE)


def write_manifest(path, model, architecture="llama", **spec):
    spec["model"] = {"uri": str(model), "architecture": architecture}
    header = {"apiVersion": "pdserve.dev/v1alpha1", "kind": "PDDeployment", "metadata": {"name": "test"}}
    path.write_text(json.dumps(header | {"spec": spec}))
    return path


def wait_for(condition, what, timeout=_TIMEOUT_SECONDS):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.05)
    return value


class Deployment:
    """`with Deployment(manifest, "decode.replicas=2") as deployment:` serves until the block ends.

    With `wait=False` the block is entered at once, for tests of a start that fails. `patience` is the
    seconds that a start or a request may take. With `quiet`, the log is printed only after a failure,
    and without the requests that succeeded.
    """

    def __init__(
        self,
        manifest,
        *overrides,
        env=None,
        colocated=False,
        port=0,
        wait=True,
        command=PDSERVE,
        cwd=None,
        patience=_TIMEOUT_SECONDS,
        quiet=False,
    ):
        self._arguments = [*command, "up", str(manifest), "--port", str(port)]
        self._arguments += [f"--set={override}" for override in overrides] + ["--colocated"] * colocated
        inherited = {name: value for name, value in os.environ.items() if name not in _KEY_VARIABLES}
        self._environment = inherited | (env or {}) | {_MARK_VARIABLE: uuid.uuid4().hex}
        self._wait, self._cwd, self._patience, self._quiet = wait, cwd, patience, quiet
        self._lines = []
        self.api_key = self._environment.get("PDSERVE_API_KEY")
        self.url = self.client = self.model = None

    def __enter__(self):
        self.process = subprocess.Popen(
            self._arguments,
            env=self._environment,
            cwd=self._cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self._started = psutil.Process(self.process.pid).create_time() - 1  # older processes are not ours
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        try:
            if self._wait:
                self.connect()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, failure, *_):
        try:
            if self.client:
                self.client.close()
            if failure is None and self.process.poll() is None:
                assert self.stop() == 0
            if failure is None:
                wait_for(lambda: not self.processes(), "every process to be gone", timeout=10)
        except BaseException as error:
            failure = error
            raise
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.wait_exit()
            if not self._quiet:
                print(self.output)  # pytest shows it if the test fails
            elif failure:
                print("".join(line for line in self._lines if '"status":200' not in line))

    @property
    def output(self):
        """All that `up` and its children have printed so far."""
        return "".join(self._lines)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait_exit()

    def wait_exit(self):
        code = self.process.wait(_TIMEOUT_SECONDS)
        self._reader.join(_TIMEOUT_SECONDS)
        return code

    def processes(self):
        """The living processes of this deployment, `up` included."""
        mark = self._environment[_MARK_VARIABLE]
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.create_time() >= self._started and process.environ().get(_MARK_VARIABLE) == mark:
                    found.append(process)
        return found

    def workers(self, role=None):
        """The router's `/workers`: dicts of role, url, state and pid."""
        workers = json.loads(self._get(f"{self.url}/workers"))
        return [worker for worker in workers if role in (None, worker["role"])]

    def metrics(self, role):
        """Sample name to value, summed over the role's processes; the role may be "router".

        A labelled sample is there twice: added into `name`, and as `name{label="value"}`.
        """
        urls = [self.url] if role == "router" else [worker["url"] for worker in self.workers(role)]
        assert urls, f"there is no {role} worker"
        totals = Counter()
        for url in urls:
            for family in text_string_to_metric_families(self._get(f"{url}/metrics")):
                for sample in family.samples:
                    totals[sample.name] += sample.value
                    if labels := ",".join(f'{key}="{value}"' for key, value in sorted(sample.labels.items())):
                        totals[f"{sample.name}{{{labels}}}"] += sample.value
        return dict(totals)

    def wait_idle(self, timeout=60):
        """Until no worker has a request or a page in use."""

        def is_idle():
            roles = {worker["role"] for worker in self.workers()}
            return not any(metrics[name] for metrics in map(self.metrics, roles) for name in IDLE_GAUGES)

        wait_for(is_idle, "the workers to go idle", timeout)

    def wait_ready(self, replaced=None):
        """Until every worker is ready, and none has the process id `replaced`."""
        wait_for(
            lambda: all(w["state"] == "ready" and w["pid"] != replaced for w in self.workers()),
            "every worker to be ready",
            self._patience,
        )

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self._lines.append(line)

    def connect(self):
        """Waits for the start, which `with` does unless `wait` is false."""
        wait_for(
            lambda: _READY.search(self.output) or not self._reader.is_alive(),
            "`up` to be ready",
            self._patience,
        )
        ready = _READY.search(self.output)
        assert ready, f"`up` ended before it was ready:\n{self.output}"
        self.url = ready[1]
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.api_key or "none",
            max_retries=0,
            timeout=self._patience,
        )
        self.model = self.client.models.list().data[0].id

    def _get(self, url):
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60) as response:
            return response.read().decode()
