import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from tests.support.deployment import Deployment, wait_for

API_KEY = "key-of-the-test"
HELLO = {"role": "user", "content": "Hello"}
LETTERS = {str(token): 100 for token in range(70, 90)}  # so that a random model writes text, and never ends


@pytest.fixture(scope="module")
def served(tiny_manifest):
    with Deployment(tiny_manifest, "decode.replicas=2", env={"PDSERVE_API_KEY": API_KEY}) as deployment:
        yield deployment


def reply(deployment, *messages):
    answer = deployment.client.chat.completions.create(
        model=deployment.model, messages=messages, temperature=0, max_tokens=8
    )
    return answer.choices[0].message.content


def test_it_serves_under_the_name_as_written(served):
    assert served.model == "it's $tiny"
    assert [(w["role"], w["state"]) for w in served.workers()] == [
        ("prefill", "ready"),
        ("decode", "ready"),
        ("decode", "ready"),
    ]
    reply(served, HELLO)
    served.wait_idle()
    assert served.metrics("prefill")["pdserve_kv_transfer_bytes_total"] > 0
    assert "decode-1    | " in served.output


def test_the_printed_example_works(served):
    wait_for(lambda: " -d " in served.output, "the example")
    example = "curl " + "\n".join(served.output.partition("  curl ")[2].splitlines()[:2])
    # A function stands in for curl, to show the arguments as the shell splits them.
    script = f"curl() {{ printf '%s\\n' \"$@\"; }}\n{example}"
    arguments = subprocess.check_output(["sh", "-c", script], env={"PDSERVE_API_KEY": API_KEY}, text=True)
    url, *options, body = arguments.splitlines()
    assert f"Authorization: Bearer {API_KEY}" in options
    assert url == f"{served.url}/v1/chat/completions"
    answer = served.client.post("/chat/completions", content=body.encode(), cast_to=object)
    assert answer["model"] == served.model


def test_it_listens_on_loopback_and_keeps_its_secrets(served):
    workers = [psutil.Process(worker["pid"]) for worker in served.workers()]
    for worker in workers:
        assert "PDSERVE_API_KEY" not in worker.environ()
        assert os.getpgid(worker.pid) == worker.pid
    shown = served.output + str([process.cmdline() for process in served.processes()])
    assert API_KEY not in shown
    assert workers[0].environ()["PDSERVE_INTERNAL_SECRET"] not in shown
    assert all(
        url.startswith("http://127.0.0.1:") for url in (served.url, *(w["url"] for w in served.workers()))
    )
    assert not [c for c in psutil.Process(served.process.pid).net_connections() if c.status == "LISTEN"]


def test_chat_keeps_the_history_until_it_is_cleared(served, pdserve):
    first = reply(served, HELLO)
    second = reply(served, HELLO, {"role": "assistant", "content": first}, HELLO)
    result = pdserve(
        *("chat", f"{served.url}/v1/", "--temperature=0", "--max-tokens=8"),
        input="Hello\n\nHello\n/clear\nHello\n",
        env=os.environ | {"PDSERVE_API_KEY": API_KEY},
    )
    assert first != second
    expected = "".join(f"{text}\n" for text in (first, second, first))
    assert result.stdout == "".join(
        c for c in expected if c in "\t\n" or not (c < " " or "\x7f" <= c <= "\x9f")
    )


def test_chat_explains_what_went_wrong(served, pdserve):
    def error(url, key=API_KEY):
        result = pdserve("chat", url, input="word " * 1000, env=os.environ | {"PDSERVE_API_KEY": key})
        assert result.returncode == 1
        return result.stderr

    assert "set PDSERVE_API_KEY" in error(served.url, key="wrong")
    assert "answered 400" in error(served.url)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot connect" in error(f"127.0.0.1:{closed.getsockname()[1]}")


def test_a_dead_worker_or_router_comes_back_at_its_address(served):
    expected, before = reply(served, HELLO), served.workers()
    os.kill(before[0]["pid"], signal.SIGKILL)
    served.wait_ready(replaced=before[0]["pid"])
    (router,) = (process for process in served.processes() if "pdserve_router" in process.cmdline())
    router.kill()
    wait_for(lambda: "router was ended by signal 9" in served.output, "the router's restart")

    def workers_if_ready():
        with contextlib.suppress(OSError):
            workers = served.workers()
            return all(worker["state"] == "ready" for worker in workers) and workers

    after = wait_for(workers_if_ready, "the new router")
    assert [worker["url"] for worker in after] == [worker["url"] for worker in before]
    assert after[1:] == before[1:]
    assert reply(served, HELLO) == expected


def test_a_restarted_worker_keeps_the_first_starts_weights_and_cache_size(served, tiny_manifest):
    weights = tiny_manifest.parent / served.model / "model.safetensors"
    original, before = weights.read_bytes(), served.workers("prefill")[0]
    try:
        weights.write_bytes(original[:-2] + bytes([original[-2] ^ 1]) + original[-1:])
        os.kill(before["pid"], signal.SIGKILL)
        wait_for(lambda: "restore the files, or start `pdserve up` again" in served.output, "the refusal")
    finally:
        weights.write_bytes(original)
    served.wait_ready(replaced=before["pid"])
    (after,) = served.workers("prefill")
    launch = json.loads(psutil.Process(after["pid"]).environ()["PDSERVE_LAUNCH"])
    assert after["pin"] == before["pin"]
    assert launch["earlier_cache_tokens"] == before["cache_tokens"]


def test_ctrl_c_lets_a_stream_finish(tiny_manifest):
    with Deployment(tiny_manifest) as deployment:
        stream = deployment.client.completions.create(
            model=deployment.model, prompt="a", max_tokens=1500, logit_bias=LETTERS, stream=True
        )
        first = next(stream)
        worker = psutil.Process(deployment.workers("decode")[0]["pid"])
        worker.suspend()  # so that the stream is still open, however fast the machine
        deployment.process.send_signal(signal.SIGINT)
        wait_for(lambda: "finishing open requests" in deployment.output, "the drain")
        worker.resume()
        assert len("".join(chunk.choices[0].text for chunk in (first, *stream))) == 1500
        assert deployment.wait_exit() == 0
        assert "did not stop in time" not in deployment.output


def test_a_paired_worker_serves_only_with_its_partner(tiny_manifest, served):
    with Deployment(tiny_manifest, "topology=paired", "decode.replicas=2") as deployment:
        urls = [worker["url"] for worker in deployment.workers()]
        assert {reply(deployment, HELLO) for _ in range(3)} == {reply(served, HELLO)}
        for number in range(8):
            reply(deployment, {"role": "user", "content": str(number)})
        deployment.stop()
    answers = [
        json.loads(line.partition("| ")[2]) for line in deployment.output.splitlines() if '"workers"' in line
    ]
    assert {tuple(each["workers"]) for each in answers} == {tuple(urls[:2]), tuple(urls[2:])}


def test_a_second_ctrl_c_kills(tiny_manifest):
    with Deployment(tiny_manifest, colocated=True) as deployment:
        (worker,) = deployment.workers("colocated")
        os.kill(worker["pid"], signal.SIGSTOP)  # it can never drain
        deployment.process.send_signal(signal.SIGINT)
        wait_for(lambda: "finishing open requests" in deployment.output, "the drain")
        assert deployment.stop(signal.SIGINT) == 130


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_an_up_that_is_ended_while_it_starts(tiny_manifest, number):
    with Deployment(tiny_manifest, wait=False) as deployment:
        wait_for(lambda: len(deployment.processes()) >= 4, "the children")
        deployment.stop(number)
        wait_for(lambda: not deployment.processes(), "the children to be gone")
        assert "Traceback" not in deployment.output


def failure(manifest, *overrides, **options):
    with Deployment(manifest, *overrides, wait=False, **options) as deployment:
        assert deployment.wait_exit() == 1
    assert "Traceback" not in deployment.output
    _, message = f"\n{deployment.output}".split("\nerror: ")
    return message


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("decode.parallelism.pp=2", "[decode-pp]"),
        ("model.uri=./absent", "there is no folder"),
        ("model.architecture=qwen2", "has model_type 'llama'"),
        ("model.revision=v1", "only a hub id has revisions"),
        ("speculative={method: dspark, draft: ./absent}", "there is no folder"),
        ("decode.replicas=64", "at most 64 workers"),
    ],
)
def test_a_bad_manifest_ends_it_with_one_message(tiny_manifest, override, cause):
    assert cause in failure(tiny_manifest, override)


def test_a_busy_port_is_found_before_the_model_is_looked_for(tiny_manifest):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"port {port}: address already in use" in failure(
            tiny_manifest, "model.uri=./absent", port=port
        )


def test_workers_that_cannot_load_end_it_with_one_message(tiny_manifest, tmp_path):
    shutil.copytree(tiny_manifest.parent, tmp_path, dirs_exist_ok=True)
    (weights,) = tmp_path.glob("*/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:1000])
    message = failure(tmp_path / tiny_manifest.name)
    assert "could not start" in message
    assert "model.safetensors" in message
