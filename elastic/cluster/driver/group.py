"""One `fit()` in a thread of its own, and what it has seen so far."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import ray

from elastic.cluster.adapter.group import Placement, WorkerHandle
from elastic.cluster.adapter.train import AttemptTrainer, TrainRun
from elastic.cluster.driver.connection import RAY_THREAD
from elastic.cluster.policy.blame import Position
from elastic.cluster.policy.hangs import Hang, HangWatch, Heartbeat
from elastic.cluster.worker.host import Assignment, request_pause, run_worker
from elastic.cluster.worker.position import own_position
from elastic.config.cluster import ClusterConfig
from elastic.training.host import Outcome

_CALM_POLL_SECONDS = 0.25
_BRISK_POLL_SECONDS = 0.03
_POLL_SECONDS_PER_WORKER = 0.002
_BRISK_FOR_SECONDS = 1.0
_POSITION_SECONDS = 3


class Group:
    """Its attributes are replaced whole by that thread, and read by the driver's."""

    def __init__(self, size: int, cluster: ClusterConfig) -> None:
        self.workers: Sequence[WorkerHandle] = ()
        self.heartbeats: Mapping[int, Heartbeat] = {}
        self.errors: Mapping[int, BaseException] = {}
        self.hang: Hang | None = None
        self.outcome: Outcome | None = None
        self.crash: BaseException | None = None
        """What `fit()` itself raised."""
        self.aborted = False
        self.changed = threading.Event()
        self._size = size
        self._watch = HangWatch(time.monotonic(), size, cluster)
        self._answered: deque[int] = deque()
        self._brisk_until = 0.0

    def start(self, assignment: Assignment, run: TrainRun, placement: Placement) -> None:
        def fit() -> None:
            try:
                trainer = AttemptTrainer(
                    lambda: run_worker(assignment), run, assignment.writer, placement, self
                )
                self.outcome = trainer.fit().return_value
            except BaseException as error:
                self.crash = error
            self.changed.set()

        threading.Thread(target=fit, name=RAY_THREAD, daemon=True).start()

    def pause(self, *, handover: bool) -> None:
        """Have the workers return after their step, with a save or with only a copy in memory."""
        self._brisk_until = time.monotonic() + 5 * _BRISK_FOR_SECONDS
        for worker in self.workers:
            worker.call(partial(request_pause, handover))

    def positions(self) -> dict[int, Position]:
        """Those of the workers that answer in time."""
        asked = {worker.call(own_position): worker.rank for worker in self.workers}
        answered, _ = ray.wait([*asked], num_returns=len(asked), timeout=_POSITION_SECONDS)
        positions = {}
        for answer in answered:
            with contextlib.suppress(ray.exceptions.RayError):
                positions[asked[answer]] = ray.get(answer)
        return positions

    def heard_nodes(self) -> set[str]:
        """Those on which a worker has answered a poll since the last call."""
        return {self.workers[self._answered.popleft()].node_id for _ in range(len(self._answered))}

    def abort(self) -> Sequence[WorkerHandle]:
        """Take the workers back. The thread may wait on a dead node for a while yet, and nobody on it."""
        self.aborted, workers = True, self.workers
        for worker in workers:
            worker.take_back()
        return workers

    def started(self, workers: Sequence[WorkerHandle]) -> None:
        self.workers = workers
        if self.aborted:
            self.abort()
        self.changed.set()

    def polled(self, health: Mapping[int, Any], errors: Mapping[int, BaseException], busy: bool) -> float:
        now = time.monotonic()
        self.hang = self._watch.observe(now, {rank: Heartbeat(**fields) for rank, fields in health.items()})
        self.heartbeats = dict(self._watch.heartbeats)
        self._answered.extend(health)
        self.errors = {**errors, **self.errors}
        if errors or self.hang:
            self.changed.set()
        # A worker's report waits for the poll that takes the one before, and polls cost the step a little.
        if busy or errors:
            self._brisk_until = max(self._brisk_until, now + _BRISK_FOR_SECONDS)
        pace = _BRISK_POLL_SECONDS if now < self._brisk_until else _CALM_POLL_SECONDS
        return max(pace, self._size * _POLL_SECONDS_PER_WORKER)
