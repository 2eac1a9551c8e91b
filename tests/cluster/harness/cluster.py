"""What tests hold: a running cluster, and the ways into it."""

import base64
import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import requests
import yaml

from pdserve_api.manifest.overrides import apply_overrides
from pdserve_api.spec import API_VERSION, KIND
from tests.cluster.harness.api import SERVER
from tests.cluster.harness.container import log_file, unpullable_mark
from tests.cluster.harness.images import ROOT

CHART = ROOT / "charts/pdserve"
VERSION = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
TOOLS = Path(sys.prefix) / "cluster-tools/bin"
SYSTEM_NAMESPACE = "pdserve-system"
PATIENCE_SECONDS = 300  # generous, since a busy machine must not fail a test

_GROUPS = {
    "apis/apps/v1": "deployments replicasets statefulsets controllerrevisions",
    "apis/batch/v1": "jobs",
    "apis/pdserve.dev/v1alpha1": "pddeployments pdpools",
    "apis/discovery.k8s.io/v1": "endpointslices",
    "apis/networking.k8s.io/v1": "networkpolicies",
    "apis/policy/v1": "poddisruptionbudgets",
}


def eventually(condition, what, timeout=PATIENCE_SECONDS):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.25)
    return value


def manifest(name, *overrides):
    """A valid PDDeployment, after overrides such as `decode.replicas=2`."""
    header = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}}
    return apply_overrides(header | {"spec": {"model": {"uri": "model", "architecture": "llama"}}}, overrides)


class Cluster:
    """`with Cluster(folder) as cluster:` runs an empty cluster until the block ends.

    Meanwhile this thread is in the cluster's network namespace, with the threads and processes that it
    starts. They reach pods and Services by address, and nothing outside.
    """

    def __init__(self, folder):
        self.folder = folder
        self.environment = {
            "PATH": f"{TOOLS}:{os.environ['PATH']}",
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
        }

    def __enter__(self):
        assert os.geteuid() == 0, "the cluster tests need root, to make namespaces and mounts"
        assert shutil.which("kube-apiserver", path=TOOLS), "`make test-cluster` installs the missing programs"
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit.close()

    def run(self, *command, stdin=None, check=True):
        """Returns the finished process. `stdin` is text, or an object to send as JSON."""
        result = subprocess.run(
            list(map(str, command)),
            input=stdin if isinstance(stdin, str) else json.dumps(stdin),
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE_SECONDS,
        )
        assert result.returncode == 0 or not check, f"{command} failed:\n{result.stdout}{result.stderr}"
        return result

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def helm(self, *arguments, **options):
        return self.run("helm", *arguments, **options)

    def namespace(self, name):
        return Namespace(self, name)

    def create_namespace(self, name, level="privileged"):
        """`level` is the Pod Security level to enforce."""
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}}
        self.kubectl(
            "create", "--filename=-", stdin={"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        )
        namespace = self.namespace(name)
        eventually(lambda: namespace.get("serviceaccounts", "default"), "the default service account")
        return namespace

    @contextlib.contextmanager
    def temporary_namespace(self, name, level="privileged"):
        """At the end its pods are killed, so that their drains cost the next test nothing."""
        namespace = self.create_namespace(name, level)
        try:
            yield namespace
        finally:
            self.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")
            namespace.kubectl("delete", "pods", "--all", "--force", "--wait=false")

    def install_chart(self, *options, namespace=SYSTEM_NAMESPACE, chart=CHART):
        """Installs or upgrades the chart, and waits until admission answers."""
        self.helm(
            *("upgrade", "--install", "pdserve", chart, "--namespace", namespace, "--create-namespace"),
            *("--wait", f"--timeout={PATIENCE_SECONDS}s", *options),
        )
        self.namespace(namespace).wait_for_admission()

    @contextlib.contextmanager
    def operator_down(self):
        system = self.namespace(SYSTEM_NAMESPACE)
        [operator] = system.get("deployments")
        name, selector = operator["metadata"]["name"], operator["spec"]["selector"]["matchLabels"]
        labels = ",".join(f"{key}={value}" for key, value in selector.items())
        system.kubectl("scale", "deployment", name, "--replicas=0")
        try:
            eventually(lambda: not system.get("pods", labels=labels), "the operator to stop")
            yield
        finally:
            system.kubectl("scale", "deployment", name, f"--replicas={operator['spec']['replicas']}")
            system.wait_for_admission()

    @contextlib.contextmanager
    def unpullable(self, image):
        mark = unpullable_mark(self.folder, image)
        mark.touch()
        try:
            yield image
        finally:
            mark.unlink()

    def read(self, path, **query):
        """GETs from the API server, at far less cost than kubectl. Returns None for what is not there."""
        assert self.init.poll() is None, f"the cluster has ended:\n{self.node_log()}"
        response = self._session.get(SERVER + path, params=query, timeout=PATIENCE_SECONDS)
        if response.status_code == 404:
            return None
        response.raise_for_status()
        return response.json()

    def node_log(self):
        return (self.folder / "node.log").read_text()

    def _start(self, stack):
        namespaces = ("--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child")
        with (self.folder / "node.log").open("w") as log:
            self.init = subprocess.Popen(
                ["unshare", *namespaces, sys.executable, "-m", "tests.cluster.harness", self.folder],
                cwd=ROOT,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the tests, which then close the pipe
            )
        stack.enter_context(self.init)
        eventually(lambda: "ready\n" in self.node_log() or self.init.poll() is not None, "the control plane")
        assert self.init.poll() is None, f"the cluster did not start:\n{self.node_log()}"

        stack.callback(_join_network, stack.enter_context(Path("/proc/thread-self/ns/net").open()))  # noqa: SIM115
        with Path(f"/proc/{self.init.pid}/ns/net").open() as network:
            _join_network(network)
        token = (self.folder / "tokens.csv").read_text().split(",")[0]
        self._session = stack.enter_context(requests.Session())
        self._session.trust_env, self._session.verify = False, str(self.folder / "ca.crt")
        self._session.headers["Authorization"] = f"Bearer {token}"


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.name, *arguments, **options)

    def apply(self, body, *arguments, check=True):
        return self.kubectl("apply", "--filename=-", *arguments, stdin=body, check=check)

    def get(self, plural, name=None, labels=None):
        """One object, or None; without a name, a list."""
        group = next((group for group, kinds in _GROUPS.items() if plural in kinds.split()), "api/v1")
        path = f"/{group}/namespaces/{self.name}/{plural}"
        if name:
            return self.cluster.read(f"{path}/{name}")
        return self.cluster.read(path, labelSelector=labels)["items"]

    def wait(self, target, condition="Ready"):
        self.kubectl("wait", target, f"--for=condition={condition}", f"--timeout={PATIENCE_SECONDS}s")

    def wait_for_admission(self):
        """The API server learns of a ready pod a moment after Helm does."""
        body = manifest("probe")
        eventually(self._has_ready_endpoint, "a ready operator")
        eventually(lambda: self.apply(body, "--dry-run=server", check=False).returncode == 0, "admission", 60)

    def url(self, service):
        """The Service's first port. Each connection to it goes to one of its ready pods."""
        spec = self.get("services", service)["spec"]
        return f"http://{spec['clusterIP']}:{spec['ports'][0]['port']}"

    def secret(self, name, key):
        return base64.b64decode(self.get("secrets", name)["data"][key]).decode()

    def logs(self, pod="*"):
        """The output of the pods whose names match, those that are gone included."""
        pattern = log_file(self.cluster.folder, self.name, pod, "*")
        files = sorted(pattern.parent.glob(pattern.name))
        return "".join(f"==> {file.stem}\n{file.read_text(errors='replace')}" for file in files)

    def report(self):
        """What explains a failure: pods, conditions, events, and the end of each pod's output."""
        parts = [self.kubectl("get", kind, check=False).stdout for kind in ("pods", "events")]
        conditions = "--output=jsonpath={range .items[*]}{.metadata.name}: {.status}{'\\n'}{end}"
        parts.append(self.kubectl("get", "pddeployments", conditions, check=False).stdout)
        for file in sorted(log_file(self.cluster.folder, self.name, "*", "*").parent.glob("*")):
            parts.append(f"==> {file}\n{file.read_text(errors='replace')[-3000:]}")
        return "\n".join(parts)

    def process(self, pod):
        """A running pod's main process, for a test to kill, suspend or measure."""
        container = self.get("pods", pod)["spec"]["containers"][0]["name"]
        label = str(log_file(self.cluster.folder, self.name, pod, container))
        [node] = psutil.Process(self.cluster.init.pid).children()
        for process in node.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if label in process.parent().cmdline() and label not in process.cmdline():
                    return process
        raise AssertionError(f"{pod} is not running")

    def _has_ready_endpoint(self):
        endpoints = (
            endpoint for piece in self.get("endpointslices") for endpoint in piece["endpoints"] or []
        )
        return any(endpoint["conditions"]["ready"] for endpoint in endpoints)


def _join_network(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        raise OSError(ctypes.get_errno(), "cannot join the network namespace")
