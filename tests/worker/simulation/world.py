"""One seeded schedule: a deployment, its requests, and what goes wrong."""

from collections import Counter

from pdserve_api.identity import ModelIdentity
from tests.worker.simulation.clients import Client, RouterLink
from tests.worker.simulation.clock import Clock
from tests.worker.simulation.node import Node
from tests.worker.simulation.peers import PeerLink, PullLink


class World:
    """Runs one seeded schedule to its end."""

    model = ModelIdentity(weights="", tokenizer="", dtype="")

    def __init__(self, seed):
        self.clock = Clock(seed)
        rng = self.clock.rng
        self.counts = Counter()
        self.page_tokens = rng.choice([1, 2, 2, 3, 4])
        self.has_slots, self.looks_ahead = rng.random() < 0.5, rng.random() < 0.3
        self.write_faults = rng.choice([1e-9, 0.03])
        self.role = rng.choice(["decode", "decode", "colocated"])
        self.prefills = {
            url: Node(self, "prefill") for url in rng.choice(["a", "a", "ab"]) if self.role == "decode"
        }
        self.routers = [RouterLink(self, Node(self, self.role)) for _ in range(rng.choice([1, 1, 2]))]
        self.peer_links, self.clients = [], {}
        span = rng.choice([1, 10, 30])
        arrived = 0.0
        for _ in range(rng.randint(3, 6)):
            arrived = arrived if rng.random() < 0.3 else span * rng.random()  # as choices of one request
            client = Client(self, arrived)
            self.clients[client.request.id] = client
            self.clock.at(client.request.arrived, self.dispatch, client)
        faults = [self._cancel, self._cancel, self._cut_peer, self._cut_router, self._kill, self._drain]
        for fault in rng.choices(faults, k=rng.randint(0, 5)):
            self.clock.at((span + 15) * rng.random(), fault)

    def run(self):
        """Returns how often each kind of event happened."""
        self.clock.run()
        for client in self.clients.values():
            client.check()
        for node in [*self.prefills.values(), *(router.node for router in self.routers)]:
            node.check_idle()
        return self.counts

    def dispatch(self, client):
        if not client.endings:
            index = self.clock.rng.randrange(len(self.routers))
            if self.routers[index].is_cut:
                self.routers[index] = RouterLink(self, self.routers[index].node)
            self.routers[index].generate(client, self.clock.rng.choice([*self.prefills] or [None]))

    def dial(self, decode, peer):
        self.peer_links.append(self.clock.rng.choice([PeerLink, PullLink])(self, decode, peer))

    def _cancel(self):
        client = self.clock.rng.choice(list(self.clients.values()))
        if client.attempt and not client.endings:
            self.counts["cancels"] += 1
            client.endings.append("cancelled")
            link, number = client.attempt
            link.cancel(number)

    def _cut_peer(self):
        if self.peer_links:
            self.clock.rng.choice(self.peer_links).cut()

    def _cut_router(self):
        self.clock.rng.choice(self.routers).cut()

    def _drain(self):
        self.clock.rng.choice(self.routers).node.service.hand_over()

    def _kill(self):
        self.kill(self.clock.rng.choice([*self.prefills, *range(len(self.routers))]))

    def kill(self, place):
        """A new incarnation takes its place."""
        if place in self.prefills:
            dead, self.prefills[place] = self.prefills[place], Node(self, "prefill")
        else:
            dead = self.routers[place].node
            self.routers[place].cut()
            self.routers[place] = RouterLink(self, Node(self, self.role))
        dead.alive = False
        self.counts[f"{dead.role} deaths"] += 1
        for link in self.peer_links:
            if dead in (link.decode, link.prefill):
                link.cut()
