"""Builds the operator image and the CPU worker image, and serves from them. Run by `make test-images`."""

import contextlib
import subprocess
import urllib.request

import msgspec
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from pdserve_api import launch
from pdserve_api.process import listening_socket
from tests.images.buildah import ROOT
from tests.support.checkpoints import write_tiny_model
from tests.support.deployment import wait_for

pytestmark = pytest.mark.timeout(3600)

ROUTER = ("python", "-m", "pdserve_router")


@pytest.fixture(scope="module")
def images(buildah):
    return {
        "operator": buildah.build("Dockerfile.operator"),
        "worker": buildah.build("Dockerfile.worker", DEVICE="cpu"),
    }


def free_listener():
    with listening_socket(launch.Listener(host="127.0.0.1", port=0)) as socket:
        return launch.Listener(host="127.0.0.1", port=socket.getsockname()[1])


def url(record):
    return f"http://127.0.0.1:{record.listener.port}"


@contextlib.contextmanager
def running(image, record, *arguments, volumes=None):
    env = {launch.LAUNCH_VARIABLE: msgspec.json.encode(record).decode(), launch.SECRET_VARIABLE: "secret"}

    def is_healthy():
        assert process.poll() is None, "the container ended"
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url(record)}/health"):
            return True

    with subprocess.Popen(image.command(*arguments, env=env, volumes=volumes)) as process:
        try:
            wait_for(is_healthy, "the container to be healthy")
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("name", ["operator", "worker"])
def test_an_image_runs_as_a_numeric_user_who_cannot_change_the_install(images, name):
    image = images[name]
    assert image.config["User"] == "65532:65532"  # a name would fail a pod's `runAsNonRoot`
    assert image.output("id").startswith("uid=65532(pdserve) gid=65532(pdserve)")
    assert image.output("find", "/opt", "/usr", "-writable", "-not", "-type", "l") == ""
    assert image.output("sh", "-c", 'mkdir -p "$HOME/.cache/x" && echo "$HOME"') == "/tmp"


@pytest.mark.parametrize("name", ["operator", "worker"])
def test_an_image_keeps_no_compiler_and_none_of_the_builds_settings(images, name):
    assert (
        images[name].output("sh", "-c", "command -v gcc; python -m pip config list | grep -v ^:env:; :") == ""
    )


def test_the_worker_image_imports_nothing_from_its_working_folder(images):
    assert images["worker"].output("python", "-c", "import sys; print('' in sys.path)") == "False"


def test_the_operator_image_has_the_operator_and_the_command_but_no_torch(images):
    image = images["operator"]
    assert "torch" not in image.output("pip", "list")
    image.output("pdserve", "check", "/examples/smollm2.yaml", volumes={"/examples": ROOT / "examples"})
    unconfigured = subprocess.run(image.command(), capture_output=True, text=True)
    assert "PDSERVE_" in unconfigured.stderr and "Traceback" not in unconfigured.stderr


@pytest.mark.parametrize("backend", ["mooncake", "nixl"])
def test_two_workers_and_a_router_in_containers_give_the_tokens_of_transformers(images, backend, tmp_path):
    model = write_tiny_model(tmp_path / "model")
    subprocess.run(["chmod", "-R", "a+rX", model], check=True)
    prompt = [1, 50, 60, 70]
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0].tolist()

    with contextlib.ExitStack() as stack:
        workers = []
        for role in ("prefill", "decode"):
            worker = launch.WorkerLaunch(
                listener=free_listener(),
                role=role,
                model="/model",
                architecture="llama",
                dtype="float32",
                transfer_backend=backend,
            )
            stack.enter_context(running(images["worker"], worker, volumes={"/model": model}))
            workers.append(launch.WorkerAddress(role=role, url=url(worker)))
        router = launch.RouterLaunch(listener=free_listener(), served_name="tiny", workers=workers)
        stack.enter_context(running(images["operator"], router, *ROUTER))
        client = stack.enter_context(openai.OpenAI(base_url=f"{url(router)}/v1", api_key="none"))
        answer = client.completions.create(
            model="tiny", prompt=prompt, max_tokens=16, temperature=0, extra_body={"return_token_ids": True}
        )
    assert prompt + answer.choices[0].token_ids == expected
