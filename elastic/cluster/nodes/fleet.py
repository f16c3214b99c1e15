"""The nodes that the run can use right now, and where its workers would go.

Ray's elastic policy counts every 20 s, and counts dead nodes for up to a minute. So the driver counts for
itself, from Ray's census and the answers of its own agents.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from elastic.checkpoint.memory.twins import survives
from elastic.cluster.nodes.agents import Agents
from elastic.cluster.nodes.census import Census, Node
from elastic.cluster.policy.sizes import Room, largest_size, place, slots, worker_resources
from elastic.cluster.policy.strikes import Strikes
from elastic.config.cluster import ClusterConfig


class Fleet:
    def __init__(
        self, cluster: ClusterConfig, micro_batches: int, census: Census, agents: Agents, strikes: Strikes
    ) -> None:
        self._cluster, self._micro_batches = cluster, micro_batches
        self._census, self._agents, self._strikes = census, agents, strikes
        self._nodes: dict[str, Node] = {}
        self._draining: set[str] = set()
        self._held: Counter[str] = Counter()
        self._placed = False
        self.worker = worker_resources(cluster, cluster.device == "gpu")
        """The resources of one worker."""
        self._choose_device(census.nodes())

    def share_out(self, micro_batches: int) -> None:
        self._micro_batches = micro_batches

    def survey(self) -> None:
        """Bring the picture up to date. It waits for no node."""
        nodes = self._census.nodes()
        self._nodes = {node.node_id: node for node in nodes}
        self._draining = {one.node_id for one in nodes if one.draining or one.node_id in self._draining}
        self._choose_device(nodes)
        self._agents.collect(nodes)
        self._agents.station(
            {at: self._capacity(at) > 0 for at in self._worth_an_agent() & self._nodes.keys()}
        )

    def roll_call(self) -> None:
        """A survey that waits for a fresh answer from every node."""
        self._agents.roll_call()
        self.survey()

    def placement(self) -> list[str]:
        """Where the workers would go."""
        return self._place(self._agents.answering())

    def usable(self) -> list[str]:
        """The nodes that have workers, or could be given some at once."""
        return [at for at in self._agents.ready() - self._draining if self._room(at)]

    def remote(self, nodes: Iterable[str]) -> set[str]:
        """All but the driver's own."""
        return set(nodes) - {self._census.home}

    def placement_without(self, leaving: Collection[str]) -> list[str]:
        """The same without these nodes, or any that is shunned."""
        return self._place(self._agents.answering() - self._shunned() - set(leaving))

    def with_capacity(self) -> list[str]:
        return [at for at in self._nodes if self._capacity(at)]

    def barrier_node(self, nodes: Sequence[str]) -> str:
        """Ray starts nothing new on a draining node, though a driver there may have minutes left."""
        return nodes[0] if self._census.home in self._draining else self._census.home

    def can_hand_over(self, nodes: Sequence[str]) -> bool:
        """Whether another attempt can follow at once, from copies that outlast the nodes that are going."""
        stays = self._census.home not in self._draining  # The copies go with the driver.
        return stays and survives(nodes, self._draining) and bool(self.placement())

    def can_do_without(self, node_id: str) -> bool:
        """Nodes that have no agent yet count too: they get one once this node is shunned."""
        return bool(self._place(self._nodes.keys() - self._agents.problems().keys() - {node_id}))

    def attainable(self) -> int:
        """The workers to ask the autoscaler for. It starts no node for a request beyond its limits."""
        largest, limits = largest_size(self._cluster, self._micro_batches), self._census.limits()
        # It counts the nodes that we shun as ours to use, so that much more brings others in their place.
        shunned = [
            one for one in self._nodes.values() if self._strikes.is_shunned(one.node_id, time.monotonic())
        ]
        wanted = largest + sum(slots(one.resources, self.worker) for one in shunned)
        return min(wanted, slots(limits, self.worker) or wanted)

    def hold(self, nodes: Sequence[str]) -> None:
        self._held = Counter(nodes)
        self._placed = self._placed or bool(nodes)

    def lost(self, nodes: Iterable[str]) -> list[str]:
        return sorted(set(nodes) - self._agents.answering())

    def gone(self, nodes: Iterable[str]) -> list[str]:
        """Unlike `lost`, this leaves out a node that is only slow to answer."""
        return sorted(set(nodes) - self._agents.ready())

    def draining(self, nodes: Iterable[str]) -> list[str]:
        return sorted(self._draining.intersection(nodes))

    def name(self, node_id: str) -> str:
        return self._nodes[node_id].name if node_id in self._nodes else f"node {node_id[:8]}"

    def shortfall(self) -> str:
        room = sum(self._room(at) for at in self._agents.answering() - self._draining - self._strikes.barred)
        needs = ", ".join(f"{amount:g} {name}" for name, amount in self.worker.items())
        notes = [f"{self.name(at)} computes wrongly" for at in self._strikes.barred & self._nodes.keys()]
        notes += self._agents.problems().values()
        notes += [
            f"{self.name(at)} is starting, or fetching the base model" for at in self._agents.arriving()
        ]
        return (
            f"waiting for workers: there is room for {room}, cluster.min_workers is "
            f"{self._cluster.min_workers}, and each needs {needs}{''.join(f'; {note}' for note in notes[:3])}"
        )

    def _capacity(self, node_id: str) -> int:
        """Workers that would fit if nothing else ran there."""
        return slots(self._nodes[node_id].resources, self.worker)

    def _shunned(self) -> set[str]:
        return {at for at in self._nodes if self._strikes.is_shunned(at, time.monotonic())}

    def _free(self, node_id: str) -> int:
        return slots(self._nodes[node_id].free, self.worker)

    def _room(self, node_id: str) -> int:
        """Ray counts our seats as in use, between attempts too."""
        return min(self._capacity(node_id), self._free(node_id) + self._held[node_id])

    def _place(self, nodes: set[str]) -> list[str]:
        now, strikes = time.monotonic(), self._strikes
        rooms = [
            Room(
                at,
                self._room(at),
                self._held[at] > 0,
                strikes.total[at],
                strikes.is_shunned(at, now),
            )
            for at in nodes - self._draining - strikes.barred
        ]
        return place(rooms, self._cluster, self._micro_batches)

    def _choose_device(self, nodes: Iterable[Node]) -> None:
        """`auto` stays open until the first placement, since the nodes with GPUs may still be joining."""
        if self._cluster.device != "auto" or self._placed or "GPU" in self.worker:
            return
        if any(node.resources.get("GPU") for node in nodes) or self._census.limits().get("GPU"):
            self.worker = worker_resources(self._cluster, gpu=True)

    def _worth_an_agent(self) -> set[str]:
        """Ours, enough others to reach the largest size, and one spare. An agent keeps a node from idling."""
        # Ray Train's barrier starts on the driver's node, and should start warm too.
        wanted = {*self._held, *({self._census.home} - self._draining)}
        stationed, counted = self._agents.stationed(), self._agents.answering() | self._agents.arriving()
        others = [at for at in self._nodes.keys() - self._draining if self._room(at) or at in stationed]
        others.sort(key=lambda at: (not self._held[at], at not in stationed, -self._free(at), at))
        missing, now = largest_size(self._cluster, self._micro_batches), time.monotonic()
        for at in others:
            wanted.add(at)
            if at in counted and self._capacity(at) and not self._strikes.is_shunned(at, now):
                if missing <= 0:
                    break
                missing -= self._room(at)
        return wanted
