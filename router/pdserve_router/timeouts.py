"""How long the router waits, in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """The router's timeouts and retry intervals, in seconds."""

    idle: float = 30  # for a connection's next request, up to the end of its headers
    idle_with_key: float = 75  # the same after a request with a key; proxies reuse a connection for 60 s
    body: float = 60  # for a client to send its request
    images: float = 10  # for all of a request's image URLs to be fetched
    reader: float = 300  # for a client that takes none of its reply
    keep_alive: float = 15  # on a quiet stream, before a comment is sent
    new_request: float = 5  # for a pair, before a 503
    replacement: float = 60  # the same, counted from the moment when the last pair was lost
    resume: float = 600  # for a pair that can continue a request: covers a model load
    wake: float = 1800  # for the workers of a sleeping deployment: covers a new node and a model load
    probe: float = 60  # for a new revision's answer to a test request
    reconnect: float = 0.25  # between two tries to reach a worker
    unusable_worker: float = 5  # the same, when it answered but cannot be used
    first_retry: float = 0.1  # between dispatches that bring no token; doubles each time
    longest_retry: float = 2
    discovery: float = 1  # between two DNS look-ups
    late_requests: float = 5  # after SIGTERM on a cluster, for proxies to stop sending requests
