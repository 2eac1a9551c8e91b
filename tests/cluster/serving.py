"""A deployment of the tiny model, the answers that it must give, and clients that keep asking."""

import contextlib
import functools
import itertools
import json
import threading
import time
from dataclasses import dataclass

import openai
import requests

from tests.cluster.harness.cluster import PATIENCE_SECONDS, eventually, manifest
from tests.support.deployment import Deployment

SEEDS = range(3)
CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 40, "seed": 7, "logprobs": True}

_DSPARK = "speculative={method: dspark, draft: draft}"
_STREAM_TOKENS = 80
_PRINTABLE_TOKENS = range(3, 97)  # one character each, so equal text means equal tokens


def served(models, *overrides):
    return manifest("demo", _DSPARK, f"model.volume.hostPath.path={models}", *overrides)


def client_of(namespace):
    return openai.OpenAI(
        base_url=f"{namespace.url('demo-router')}/v1",
        api_key=namespace.secret("demo-api-key", "api-key"),
        max_retries=0,
        timeout=PATIENCE_SECONDS,
    )


@functools.cache
def reference(models):
    """From `pdserve up` on the same manifest: the reply to `CHAT`, and each seed's stream."""
    path = models / "reference.json"
    path.write_text(json.dumps(served(models)))
    with Deployment(path, colocated=True) as local:
        reply = local.client.chat.completions.create(model=local.model, **CHAT)
        texts = ["".join(stream_text(local.client, seed)) for seed in SEEDS]
    assert [len(text) for text in set(texts)] == [_STREAM_TOKENS] * len(SEEDS)
    return reply.choices[0], texts


def stream_text(client, seed, tokens=_STREAM_TOKENS):
    request = {
        "model": "model",
        "prompt": "once upon a time",
        "max_tokens": tokens,
        "seed": seed,
        "logit_bias": dict.fromkeys(_PRINTABLE_TOKENS, 100),
    }
    # Raw lines: the library's own parsing would cost more CPU than the model.
    with client.completions.with_streaming_response.create(stream=True, **request) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                assert "error" not in event, event
                yield event["choices"][0]["text"]


def status(namespace, name="demo"):
    """Once it describes the current spec; with the conditions by type."""

    def current():
        body = namespace.get("pddeployments", name)
        found = body.get("status", {})
        return found.get("observedGeneration") == body["metadata"]["generation"] and found

    found = eventually(current, f"the status of {name}")
    return found | {each["type"]: each for each in found["conditions"]}


def wait_for_reason(namespace, kind, reason, name="demo"):
    def matching():
        found = status(namespace, name)
        return found[kind]["reason"] == reason and found

    return eventually(matching, f"{kind} to be {reason}")


def change(demo, **spec):
    demo.kubectl("patch", "pdd/demo", "--type=merge", "--patch", json.dumps({"spec": spec}))


def settle(demo):
    return wait_for_reason(demo, "Progressing", "Complete")


def pods(namespace, role="prefill,decode"):
    return {
        pod["metadata"]["name"]: pod for pod in namespace.get("pods", labels=f"pdserve.dev/role in ({role})")
    }


def is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def metric(pod, name):
    """The sum of the samples of that name; it may include labels."""
    lines = requests.get(f"http://{pod['status']['podIP']}:8000/metrics", timeout=60).text.splitlines()
    values = [float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{"))]
    assert values, f"there is no {name}"
    return sum(values)


@dataclass
class _Stream:
    sent: float
    ended: float = float("inf")


class Traffic(contextlib.AbstractContextManager):
    """Clients that stream without a pause and never retry. Replies are whole, and equal any `texts`."""

    def __init__(self, namespace, texts=None):
        self._namespace, self._texts = namespace, texts
        self._streams, self._failures, self._stop = [], [], threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[seed], daemon=True) for seed in SEEDS]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self._outlast(time.monotonic())
        return self

    def __exit__(self, failure, *_):
        if failure is None:
            self._outlast(time.monotonic())
        self._stop.set()
        for thread in self._threads:
            thread.join(PATIENCE_SECONDS if failure is None else 0)
        assert not self._failures

    @contextlib.contextmanager
    def throughout(self):
        """At no moment of the block are all clients between two streams."""
        start = time.monotonic()
        yield
        end, covered = time.monotonic(), start
        for stream in sorted(self._streams, key=lambda each: each.sent):
            if stream.sent <= covered:
                covered = max(covered, stream.ended)
        assert covered >= end
        self._outlast(start)
        assert not self._failures

    def _outlast(self, moment):
        def is_done():
            later = [each for each in self._streams if moment < each.ended < float("inf")]
            return self._failures or len(later) >= len(self._threads)

        eventually(is_done, "streams to end")

    def _run(self, first_seed):
        with client_of(self._namespace) as client:
            for seed in itertools.islice(itertools.cycle(SEEDS), first_seed, None):
                self._streams.append(stream := _Stream(time.monotonic()))
                try:
                    text = "".join(stream_text(client, seed))
                    assert text == self._texts[seed] if self._texts else len(text) == _STREAM_TOKENS
                except Exception as error:
                    self._failures.append(f"at {time.strftime('%X')}: {error!r} from {error.__cause__!r}")
                    return
                finally:
                    stream.ended = time.monotonic()
                if self._stop.is_set():
                    return
