"""Keys and secrets, through the real processes."""

import os
import signal
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from urllib.parse import urlsplit

import psutil
import pytest

from pdserve_api import wire
from tests.support.deployment import Deployment, wait_for

OLD_KEY, NEW_KEY, OLD_SECRET, NEW_SECRET = VALUES = (
    "k3y-before",
    "k3y-after",
    "s3cret-before",
    "s3cret-after",
)
LINKS = (wire.TOKENIZER_PATH, wire.ROUTER_LINK_PATH, wire.PEER_LINK_PATH)


@pytest.fixture(scope="module")
def served(tiny_manifest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    (keys := folder / "keys").write_text(OLD_KEY)
    (secrets := folder / "secrets").write_text(OLD_SECRET)
    files = {"PDSERVE_API_KEY_FILE": str(keys), "PDSERVE_INTERNAL_SECRET_FILE": str(secrets)}
    with Deployment(tiny_manifest, env=files | {"PDSERVE_API_KEY": OLD_KEY}) as deployment:
        deployment.keys, deployment.secrets = keys, secrets
        yield deployment


def status(url, token=None, method="GET"):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers, method=method)) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def complete(served, **options):
    client = served.client.with_options(api_key=served.api_key)
    return client.completions.create(model=served.model, prompt="a", logit_bias={"70": 100}, **options)


def test_keys_and_secrets_rotate_under_load_without_a_restart(served):
    before, done, answers = served.workers(), Event(), []

    def load():
        while not done.is_set():
            answers.append(complete(served, max_tokens=4).choices[0].text)

    def let_requests_pass():
        wanted = len(answers) + 3
        wait_for(lambda: len(answers) >= wanted or running.done(), "more requests")

    stream = complete(served, max_tokens=500, stream=True)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(load)
        try:
            served.keys.write_text(f"{OLD_KEY}\n{NEW_KEY}")
            served.secrets.write_text(f"{OLD_SECRET}\n{NEW_SECRET}")
            let_requests_pass()
            served.api_key = NEW_KEY
            let_requests_pass()
            served.keys.write_text(NEW_KEY)
            served.secrets.write_text(NEW_SECRET)
            let_requests_pass()
        finally:
            done.set()
        running.result()
    assert len(set(answers)) == 1
    assert len("".join(chunk.choices[0].text for chunk in stream)) == 500
    assert served.workers() == before
    assert status(f"{served.url}/v1/models", OLD_KEY) == 401
    for worker in before:
        url = worker["url"] + wire.TOKENIZER_PATH
        assert (status(url, OLD_SECRET), status(url, NEW_SECRET)) == (401, 200)

    # The router and decode started with the old secret, and now must dial with the new one.
    os.kill(before[0]["pid"], signal.SIGKILL)
    served.wait_ready(replaced=before[0]["pid"])
    assert complete(served, max_tokens=4).choices[0].text == answers[0]


def test_each_door_opens_to_its_own_key_only(served):
    key, secret = served.keys.read_text(), served.secrets.read_text()
    routes = ("/workers", "/v1/models", "/v1/completions", "/tokenize", "/openapi.json")
    doors = [(served.url, routes, secret), *((worker["url"], LINKS, key) for worker in served.workers())]
    for url, paths, other in doors:
        assert status(f"{url}/health") == status(f"{url}/metrics") == 200
        for path in (*paths, "/", "/health/", f"/health/..{paths[0]}", f"{paths[0]}?/health"):
            statuses = {status(url + path, token, way) for token in (None, other) for way in ("GET", "POST")}
            assert statuses == {401}, url + path


def test_no_secret_is_shown_even_when_a_request_that_holds_it_is_malformed(served):
    urls = [served.url, *(worker["url"] for worker in served.workers())]
    for url in urls:
        for value, ending in zip(VALUES, ("\r", "\0", "x" * 10_000, "\r"), strict=True):
            with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
                request = f"GET /workers HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {value}{ending}\r\n\r\n"
                connection.sendall(request.encode())
                assert b" 400 " in connection.recv(100)
    wait_for(lambda: served.output.count("Error handling request") == 4 * len(urls), "the log")
    shown = served.output + str(served.workers()) + str([each.cmdline() for each in served.processes()])
    shown += "".join(str(served.metrics(role)) for role in ("router", "prefill", "decode"))
    assert [value for value in VALUES if value in shown] == []
    for worker in served.workers():
        assert not [name for name in psutil.Process(worker["pid"]).environ() if "PDSERVE_API_KEY" in name]
