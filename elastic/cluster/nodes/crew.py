"""The workers' processes and their room, which outlast an attempt.

Starting a process is most of a restart. So those that survive an attempt go on to the next, and one more
stands by on each node. A standby can hold no resources while its node is full, so a placement group holds
each worker's: its seat.
"""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from elastic.cluster.adapter.group import Placement, Seat, WorkerHandle, start_barrier
from elastic.cluster.adapter.worker import ReusableWorker
from elastic.cluster.nodes.agents import Agents
from elastic.cluster.runtime import UNCONFINED, on_node
from elastic.cluster.worker.host import warm_up
from elastic.cluster.worker.seat import seatless_environment

_THREADS_END_SECONDS = 3.0
"""A survivor that is still busy by then is replaced."""
_LEAVE_SECONDS = 15.0
"""Freeing a large model's memory takes longer than that."""
_PING_SECONDS = 0.1
_CHECK_SECONDS = 5.0
"""How often standbys that have died are replaced."""

_log = logging.getLogger(__name__)


@dataclass
class _Place:
    """A seat, and what is known of the process in it."""

    node_id: str
    seat: Seat
    pid: int | None = None
    leaving: Any = None
    """Its answer to being told that its attempt is over."""


class Crew:
    """Only the driver's own thread uses it. All that it starts dies with the driver."""

    def __init__(self, agents: Agents, runtime_env: Mapping[str, Any]) -> None:
        self._agents, self._runtime_env = agents, dict(runtime_env)
        self._worker_env = seatless_environment(runtime_env)
        self._places: list[_Place] = []
        self._standbys: dict[str, Any] = {}
        self._barrier: Any = None
        self._spare_barrier: dict[str, Any] = {}
        """At most one, by its node."""
        self._checked_at = time.monotonic()

    def assemble(self, nodes: Sequence[str], worker: Mapping[str, float], barrier_node: str) -> Placement:
        """A seat with a process in it on each of `nodes`. It waits only for the survivors."""
        wanted = Counter(nodes)
        for place in sorted(self._places, key=lambda place: place.leaving is None):
            if wanted[place.node_id] > 0 and place.seat.resources == worker:
                wanted[place.node_id] -= 1
            else:
                self._give_up(place)
        self._places += [_Place(node, self._reserve(node, worker)) for node in wanted.elements()]
        self._await_survivors()
        empty = [place for place in self._places if place.seat.actor is None]
        self._drop_the_dead({place.node_id for place in empty})
        for place in empty:
            actor = self._standbys.pop(place.node_id, None) or self._start(place.node_id)
            place.seat = replace(place.seat, actor=actor)
        self._barrier = self._spare_barrier.pop(barrier_node, None) or self._start_barrier(barrier_node)
        self._places.sort(key=lambda place: nodes.index(place.node_id))
        return Placement([place.seat for place in self._places], self._barrier)

    def end_attempt(self, workers: Sequence[WorkerHandle], keep: bool) -> None:
        """Tell the workers to leave their attempt, or else end them. It waits for none."""
        pids = {worker.actor: worker.pid for worker in workers}
        for place in self._places:
            place.pid = pids.get(place.seat.actor, place.pid)
            if keep and workers:
                place.leaving = place.seat.actor.leave_attempt.remote(_THREADS_END_SECONDS)
            else:
                self._vacate(place)
        # This frees whoever waits there. A worker that is cut off may yet come to it, so it is never reused.
        ray.kill(self._barrier)

    def keep_standbys(self, nodes: Collection[str], barrier_node: str | None) -> None:
        """On these nodes alone."""
        if time.monotonic() - self._checked_at > _CHECK_SECONDS:
            self._checked_at = time.monotonic()
            self._drop_the_dead(nodes)
        for node in self._standbys.keys() - nodes:
            ray.kill(self._standbys.pop(node))
        for node in set(nodes) - self._standbys.keys():
            self._standbys[node] = self._start(node)
            self._standbys[node].execute.remote(warm_up)
        for node in self._spare_barrier.keys() - {barrier_node}:
            ray.kill(self._spare_barrier.pop(node))
        if barrier_node and not self._spare_barrier:
            self._spare_barrier[barrier_node] = self._start_barrier(barrier_node)

    def close(self) -> None:
        """End every process, and give all the room back. The crew can be assembled again."""
        for place in [*self._places]:
            self._give_up(place)
        self.keep_standbys((), None)

    def _await_survivors(self) -> None:
        asked = {place.leaving: place for place in self._places if place.leaving is not None}
        ray.wait([*asked], num_returns=len(asked), timeout=_LEAVE_SECONDS)
        for answer, place in asked.items():
            try:
                problem = ray.get(answer, timeout=0)
            except ray.exceptions.GetTimeoutError:
                problem = f"it has not answered in {_LEAVE_SECONDS:.0f} s"
            except ray.exceptions.RayActorError:
                problem = "it has died"
            except ray.exceptions.RayError as error:
                problem = str(error).strip().splitlines()[-1]
            place.leaving, place.seat = None, replace(place.seat, predecessor=None)
            if problem:
                _log.info("the worker with pid %s is replaced: %s", place.pid, problem)
                self._vacate(place)

    def _drop_the_dead(self, nodes: Collection[str]) -> None:
        """Of the spare barrier and these nodes' standbys.

        One that does not answer is still starting, and so is ahead of any that would be started now.
        """
        spares = [(self._standbys, node) for node in nodes if node in self._standbys]
        spares += [(self._spare_barrier, node) for node in self._spare_barrier]
        asked = {actors[node].__ray_ready__.remote(): (actors, node) for actors, node in spares}
        for answer in ray.wait([*asked], num_returns=len(asked), timeout=_PING_SECONDS)[0]:
            try:
                ray.get(answer)
            except ray.exceptions.RayError:
                actors, node = asked[answer]
                del actors[node]

    def _reserve(self, node_id: str, worker: Mapping[str, float]) -> Seat:
        room = ray.util.placement_group([dict(worker)], bundle_label_selector=[on_node(node_id)])
        gpu_ids = None
        if "GPU" in worker:  # Ray tells which GPU a bundle holds only to what runs in it.
            options = {"scheduling_strategy": PlacementGroupSchedulingStrategy(room, 0)}
            gpu_ids = _gpu_ids.options(runtime_env=self._runtime_env, **options).remote()
        return Seat(room, worker, gpu_ids)

    def _start(self, node_id: str) -> Any:
        return ReusableWorker.options(**_on(node_id), runtime_env=self._worker_env).remote()

    def _start_barrier(self, node_id: str) -> Any:
        return start_barrier(**_on(node_id), runtime_env=self._runtime_env)

    def _vacate(self, place: _Place) -> None:
        if place.seat.actor is not None:
            if place.pid is not None:
                self._agents.end_worker(place.node_id, place.pid)
            ray.kill(place.seat.actor)
            place.seat = replace(place.seat, actor=None, predecessor=place.pid)
        place.pid = place.leaving = None

    def _give_up(self, place: _Place) -> None:
        self._vacate(place)
        self._places.remove(place)
        with contextlib.suppress(ray.exceptions.RayError):
            ray.util.remove_placement_group(place.seat.room)


def _on(node_id: str) -> dict[str, Any]:
    return {"label_selector": on_node(node_id), **UNCONFINED}


@ray.remote(num_cpus=0, num_gpus=1)
def _gpu_ids() -> list[str]:
    return [str(one) for one in ray.get_gpu_ids()]
