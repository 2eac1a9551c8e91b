"""One container on the test node: pulling, starting, probing, stopping and restarting it."""

import asyncio
import contextlib
import json
import os
import sys
import time
from pathlib import Path
from urllib.parse import quote

from tests.cluster.harness import images, inputs, probes

IMAGE_USER = 65532  # every image is this Python environment, with a user that is not root

_SANDBOX = Path(__file__).with_name("sandbox.py")
_BACK_OFF_SECONDS = (2, 4, 8, 16, 32, 60)  # a kubelet's run from 10 s to 5 min
_START_ERROR = 128


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def unpullable_mark(cluster_folder, image):
    return cluster_folder / f"unpullable-{quote(image, safe='')}"


def log_file(cluster_folder, namespace, pod, container):
    return cluster_folder / "pods" / namespace / f"{pod}.{container}.log"


class Container:
    def __init__(self, pod, spec, is_init):
        self.pod, self.spec = pod, spec
        self.has_run = self.has_succeeded = False
        self.status = {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0}
        self._set(state={"waiting": {"reason": "ContainerCreating"}}, ready=False, started=False)
        self._restart_policy = pod.spec["restartPolicy"]
        if is_init and self._restart_policy == "Always":
            self._restart_policy = "OnFailure"
        self._security = pod.spec.get("securityContext", {}) | spec.get("securityContext", {})
        self._user = self._security.get("runAsUser", IMAGE_USER)
        self._group = self._security.get("runAsGroup", IMAGE_USER)
        self._command = spec.get("command", []) + spec.get("args", [])
        self._folder = pod.scratch / f"container-{spec['name']}"
        self._log = log_file(pod.cluster_folder, pod.namespace, pod.name, spec["name"])
        self._process = self._environment = None

    async def run(self):
        """Returns once the container has ended for good."""
        while await self._prepare():
            ending = await self._run_once()
            self.has_succeeded = ending["exitCode"] == 0
            self._set(state={"terminated": ending}, ready=False, started=False)
            restarts = {"Always": True, "OnFailure": not self.has_succeeded, "Never": False}
            if self.pod.deleted.is_set() or not restarts[self._restart_policy]:
                return
            seconds = _BACK_OFF_SECONDS[min(self.status["restartCount"], len(_BACK_OFF_SECONDS) - 1)]
            self._set(lastState={"terminated": ending})
            await self._wait("CrashLoopBackOff", f"back-off {seconds}s restarting failed container", seconds)

    def kill(self):
        if self._process and self._process.returncode is None:
            self._process.kill()

    async def execute(self, command):
        """Runs a command inside the container, and returns whether it succeeded."""
        try:
            target = (self._folder / "pid").read_text()
        except FileNotFoundError:
            return False
        process = await asyncio.create_subprocess_exec(
            *("nsenter", "--target", target, "--mount", "--pid", "--uts", "--root", "--wd"),
            *(f"--setuid={self._user}", f"--setgid={self._group}", "--", *command),
            env=self._environment,
            stdin=asyncio.subprocess.DEVNULL,
        )
        return await process.wait() == 0

    def _set(self, **fields):
        if not fields.items() <= self.status.items():
            self.status = self.status | fields
            self.pod.changed.set()

    async def _wait(self, reason, message, seconds):
        self._set(state={"waiting": {"reason": reason, "message": message}})
        await self.pod.pause(seconds)

    async def _prepare(self):
        """Waits for the image and the environment, and returns whether the pod is still wanted."""
        image, has_failed = self.spec["image"], False
        while not self.pod.deleted.is_set():
            if unpullable_mark(self.pod.cluster_folder, image).exists():
                if has_failed:
                    await self._wait("ImagePullBackOff", f'Back-off pulling image "{image}"', 2)
                else:
                    await self._wait("ErrImagePull", f'failed to pull image "{image}": not found', 2)
                has_failed = True
                continue
            try:
                self._environment = await inputs.environment(self.pod, self.spec)
                if not self._command:
                    raise inputs.MissingError("no command specified")
                if self._user == 0 and self._security.get("runAsNonRoot"):
                    raise inputs.MissingError("container's runAsUser breaks non-root policy")
            except inputs.MissingError as error:
                await self._wait("CreateContainerConfigError", str(error), 2)
            else:
                return not self.pod.deleted.is_set()
        return False

    async def _run_once(self):
        self._folder.mkdir(exist_ok=True)
        self._log.parent.mkdir(parents=True, exist_ok=True)
        message_file = self._folder / "termination-log"
        message_file.write_text("")
        message_file.chmod(0o666)
        with self._log.open("ab") as log:
            log_start = log.tell()
            # The log's name is there for `Cluster.process`, which finds a container by it.
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", _SANDBOX, self._write_plan(message_file), self._log),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        started = now()
        count = self.status["restartCount"] + self.has_run
        self._set(state={"running": {"startedAt": started}}, restartCount=count)
        self.has_run = True

        async with asyncio.TaskGroup() as tasks:
            helpers = [tasks.create_task(self._probe()), tasks.create_task(self._stop_when_deleted())]
            code = await self._process.wait()
            for helper in helpers:
                helper.cancel()
        code = code if code >= 0 else 128 - code
        message = message_file.read_bytes()[-4096:]
        if code and not message and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            message = self._log.read_bytes()[log_start:][-2048:]
        return {
            "exitCode": code,
            "reason": {0: "Completed", _START_ERROR: "StartError"}.get(code, "Error"),
            "message": message.decode(errors="replace"),
            "startedAt": started,
            "finishedAt": now(),
        }

    def _write_plan(self, message_file):
        groups = self._security.get("supplementalGroups", [])
        plan = {
            "command": [inputs.expand(word, self._environment) for word in self._command],
            "init": "command" not in self.spec,
            "environment": self._environment,
            "directory": self.spec.get("workingDir", "/"),
            "hostname": self.pod.name[:63],
            "user": self._user,
            "groups": [self._group, *groups, self._security.get("fsGroup", self._group)],
            "read_only_root": self._security.get("readOnlyRootFilesystem", False),
            "image": images.folders(self.pod.cluster_folder, self.spec["image"]),
            "hosts": os.fspath(self.pod.dns_folder / self.pod.namespace),
            "mounts": [
                *self.pod.volumes.mounts(self.spec),
                (os.fspath(message_file), self.spec["terminationMessagePath"], False),
            ],
        }
        (self._folder / "plan.json").write_text(json.dumps(plan))
        return self._folder / "plan.json"

    async def _probe(self):
        if probe := self.spec.get("startupProbe"):
            async for passes in probes.verdicts(self, probe):
                if passes:
                    break
                return await self._stop(self._grace_after(probe))
        self._set(started=True, ready="readinessProbe" not in self.spec)
        await asyncio.gather(self._probe_readiness(), self._probe_liveness())
        return None

    async def _probe_readiness(self):
        if probe := self.spec.get("readinessProbe"):
            async for passes in probes.verdicts(self, probe):
                self._set(ready=passes)

    async def _probe_liveness(self):
        if probe := self.spec.get("livenessProbe"):
            async for passes in probes.verdicts(self, probe):
                if not passes and not self.pod.deleted.is_set():
                    await self._stop(self._grace_after(probe))

    def _grace_after(self, probe):
        return (self.pod.spec | probe)["terminationGracePeriodSeconds"]

    async def _stop_when_deleted(self):
        await self.pod.deleted.wait()
        await self._stop(self.pod.grace_seconds)

    async def _stop(self, grace_seconds):
        with contextlib.suppress(TimeoutError, ProcessLookupError):
            async with asyncio.timeout(grace_seconds):
                if hook := self.spec.get("lifecycle", {}).get("preStop"):
                    await probes.act(self, hook)
                self._process.terminate()
                await self._process.wait()
        self.kill()
