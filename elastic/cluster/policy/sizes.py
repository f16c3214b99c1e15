"""How many workers to run, where, and when to grow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from elastic.config.cluster import ClusterConfig

_SETBACK_WITHIN_SECONDS = 600
_LONGEST_PATIENCE_SECONDS = 1800


@dataclass(frozen=True)
class Room:
    """What a node that answers has to offer."""

    node_id: str
    slots: int
    in_use: bool = False
    """The last attempt ran here, so the node's caches are warm."""
    strikes: int = 0
    """Failures blamed on this node."""
    shunned: bool = False
    """It fails again and again, so it is used only to reach the minimum."""


def worker_resources(cluster: ClusterConfig, gpu: bool) -> dict[str, float]:
    return {"CPU": cluster.cpus_per_worker, **({"GPU": 1} if gpu else {}), **cluster.resources}


def slots(resources: Mapping[str, float], worker: Mapping[str, float]) -> int:
    """How many workers fit."""
    # Ray counts resources in ten-thousandths.
    return min(
        round(resources.get(name, 0) * 1e4) // max(1, round(need * 1e4)) for name, need in worker.items()
    )


def largest_size(cluster: ClusterConfig, micro_batches: int) -> int:
    return min(cluster.max_workers, micro_batches)


def place(rooms: Sequence[Room], cluster: ClusterConfig, micro_batches: int) -> list[str]:
    """A node for each worker, on as few and as trusty nodes as possible. Empty below the minimum."""
    nodes: list[str] = []
    for room in sorted(
        rooms, key=lambda room: (room.shunned, room.strikes, not room.in_use, -room.slots, room.node_id)
    ):
        if not room.shunned or len(nodes) < cluster.min_workers:
            nodes += [room.node_id] * room.slots
    return nodes[: largest_size(cluster, micro_batches)] if len(nodes) >= cluster.min_workers else []


def passes(workers: int, micro_batches: int) -> int:
    """A step lasts as long as its busiest worker's passes."""
    return -(-micro_batches // workers)


class Growth:
    """Says when to grow: once a faster size has been possible for a while, and for longer after each flap."""

    def __init__(self, patience: float, micro_batches: int) -> None:
        self._base = self._patience = patience
        self._micro_batches = micro_batches
        self._offer: tuple[int, float] | None = None
        self._grew_at: float | None = None

    def share_out(self, micro_batches: int) -> None:
        self._micro_batches = micro_batches

    def is_due(self, now: float, workers: int, possible: int) -> bool:
        offered = passes(max(possible, workers), self._micro_batches)
        if offered == passes(workers, self._micro_batches):
            self._offer = None
            return False
        # A changed offer starts the wait again, so that nodes arriving one by one cost one restart.
        if self._offer is None or self._offer[0] != offered:
            self._offer = (offered, now)
        return now - self._offer[1] >= self._patience

    def resized(self, now: float, before: int, after: int) -> None:
        """Told as each attempt begins."""
        self._offer = None
        if after > before:
            self._grew_at = now
        elif after < before:
            flapped = self._grew_at is not None and now - self._grew_at < _SETBACK_WITHIN_SECONDS
            longer = max(self._base, min(2 * self._patience, _LONGEST_PATIENCE_SECONDS))
            self._patience = longer if flapped else self._base
            self._grew_at = None
