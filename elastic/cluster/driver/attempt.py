"""Watching one attempt to its end, and saying what ended it."""

import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import ray.exceptions

from elastic.cluster.adapter.dashboard import Dashboard
from elastic.cluster.driver.group import Group
from elastic.cluster.driver.logs import RunLog
from elastic.cluster.driver.steering import Steering
from elastic.cluster.driver.stopping import StopRequests
from elastic.cluster.nodes.agents import Agents
from elastic.cluster.nodes.crew import Crew
from elastic.cluster.nodes.fleet import Fleet
from elastic.cluster.policy.bad_nodes import SlowNodes
from elastic.cluster.policy.blame import awaited_ranks, rank_to_blame
from elastic.cluster.policy.hangs import Hang
from elastic.cluster.policy.retries import Failure, root_cause
from elastic.cluster.policy.silence import SilenceWatch
from elastic.cluster.policy.sizes import Growth
from elastic.cluster.worker.failures import WorkerError
from elastic.config.cluster import ClusterConfig
from elastic.errors import ElasticError, LeaseLostError, StorageError
from elastic.runs.events import Reason
from elastic.runs.lease import Lease
from elastic.training.host import Outcome

_TICK_SECONDS = 0.2
_SURVEY_SECONDS = 0.5
_ECHO_SECONDS = 1.0
"""How long to wait for the cause, when all that ranks report is that a peer has gone."""
_SEEN_BY_PEERS = ("link", "peer")
_LEAVE_SURVIVORS_SOUND = ("lost", "node_lost", "peer", "ray", "storage", "hub")
"""After any other failure a process may be the cause, as after a CUDA error, so all are replaced."""
_LAST_OUTCOMES = ("finished", "corrupted")
"""Those that no worker outlives."""
_SETTLING_SECONDS = 2.0
"""Standbys are started only after this, so that they take no time from the restart."""


@dataclass(frozen=True)
class Ending:
    outcome: Outcome | None = None
    failure: Failure | None = None
    """With neither, the attempt was ended for a stop or a drain, with nothing to save or no time to."""
    planned: tuple[Reason, str] | None = None
    """The next attempt's reason and detail, if the driver had asked this one to make way."""


@dataclass
class Attempt:
    number: int
    nodes: Sequence[str]
    group: Group
    crew: Crew
    fleet: Fleet
    agents: Agents
    dashboard: Dashboard
    cluster: ClusterConfig
    growth: Growth
    slow_nodes: SlowNodes
    stop: StopRequests
    steering: Steering
    lease: Lease
    log: RunLog
    must_save: bool = False
    """Only memory holds the last steps, so a stop waits for the workers to start."""
    _planned: tuple[Reason, str] | None = None
    _asked: Literal["handover", "save"] | None = None

    def watch(self) -> Ending:
        """Returns once the workers have ended, or have been told to."""
        ending = None
        try:
            ending = self._await_ending()
        finally:
            self.crew.end_attempt(self.group.abort(), keep=ending is not None and self._keeps_workers(ending))
        if ending.failure:
            self.fleet.roll_call()
            self._notice_drain()
            ending = replace(ending, failure=self._with_nodes(ending.failure))
        return replace(ending, planned=self._planned)

    def _keeps_workers(self, ending: Ending) -> bool:
        if not self.cluster.reuse_workers or self.stop.cause:
            return False
        if ending.failure:
            return ending.failure.kind in _LEAVE_SURVIVORS_SOUND
        return ending.outcome is None or ending.outcome.kind not in _LAST_OUTCOMES

    def _await_ending(self) -> Ending:
        group, began = self.group, time.monotonic()
        silence = SilenceWatch(began, self.fleet.remote(self.nodes), self.cluster.silence_timeout)
        surveyed, shown, echo_since = began, False, 0.0
        while True:
            group.changed.wait(_TICK_SECONDS)
            group.changed.clear()
            now = time.monotonic()
            if group.workers and not shown:
                shown = True
                self.dashboard.attempt_running(self.number, [one.record for one in group.workers])
            if group.outcome:
                return Ending(outcome=group.outcome)
            if self.lease.lost:
                lost = LeaseLostError("another driver has taken the run over, so this one has stopped")
                return Ending(failure=Failure("final", str(lost), error=lost))
            if failures := self._failures():
                cause = root_cause(failures)
                if cause.kind in _SEEN_BY_PEERS and not echo_since:
                    echo_since = now
                    self.fleet.roll_call()  # A lost node sends no error of its own to wait for.
                    group.changed.set()
                elif (
                    cause.kind not in _SEEN_BY_PEERS
                    or self.fleet.lost(self.nodes)
                    or now - echo_since > _ECHO_SECONDS
                ):
                    return Ending(failure=self._with_rank(cause, failures))
                continue
            if hang := group.hang:
                return Ending(failure=self._investigate(hang))
            if now - surveyed >= _SURVEY_SECONDS:
                surveyed = now
                self._plan_ahead(now)
                if group.heartbeats and now - began > _SETTLING_SECONDS and self.cluster.warm_start:
                    self.crew.keep_standbys(self.fleet.usable(), self.fleet.barrier_node(self.nodes))
            if silent := silence.observe(now, group.heard_nodes() | self.agents.heard_nodes()):
                detail = f"{self._names(silent)} was silent for {self.cluster.silence_timeout:g} s"
                return Ending(failure=Failure("node_lost", detail))
            if self.stop.at_once:
                return Ending()
            if not group.heartbeats:
                if (self.stop.cause and not self.must_save) or self.fleet.draining(self.nodes):
                    return Ending()
                if failure := self._failure_to_start(now - began):
                    return Ending(failure=failure)
            elif self.stop.cause or self.steering.is_asked or self._planned:
                self._ask_to_leave()

    def _ask_to_leave(self) -> None:
        """A handover becomes a save if the next attempt ceases to be sure."""
        handover = not (self.stop.cause or self.steering.is_asked) and self.fleet.can_hand_over(self.nodes)
        if self._asked is None or (self._asked == "handover" and not handover):
            self._asked = "handover" if handover else "save"
            self.group.pause(handover=handover)

    def _plan_ahead(self, now: float) -> None:
        self.fleet.survey()
        self._notice_drain()
        if self._planned is None and self.cluster.leave_slow_nodes:
            self._notice_slow(now)
        if self._planned is None and any(
            heartbeat.phase != "start" for heartbeat in self.group.heartbeats.values()
        ):
            possible = len(self.fleet.placement())
            if self.growth.is_due(now, len(self.nodes), possible):
                self._planned = ("grow", f"there is room for {possible} workers")

    def _notice_slow(self, now: float) -> None:
        slowdowns = dict(leader.slow) if (leader := self.group.heartbeats.get(0)) else {}
        nodes = [worker.node_id for worker in self.group.workers]
        if slowdowns and (
            leaving := self.slow_nodes.leave(now, slowdowns, nodes, self.fleet.placement_without)
        ):
            rank = max(slowdowns, key=slowdowns.__getitem__)
            pace = f"rank {rank} took {slowdowns[rank]:.1f} times the usual time"
            self._planned = ("slow", f"{pace}, and the run is faster without {self._names(leaving)}")

    def _notice_drain(self) -> None:
        if draining := self.fleet.draining(self.nodes):
            self._planned = ("preempted", f"{self._names(draining)} got notice of preemption")

    def _failure_to_start(self, seconds: float) -> Failure | None:
        if gone := self.fleet.gone(self.nodes):
            return Failure("node_lost", f"{self._names(gone)} was lost as the workers started")
        if seconds > self.cluster.start_timeout:
            return Failure(
                "hang", f"the workers did not start within cluster.start_timeout ({seconds:.0f} s)"
            )
        return None

    def _failures(self) -> list[Failure]:
        failures = [self._read_error(rank, error) for rank, error in self.group.errors.items()]
        if crash := self.group.crash:
            failures.append(_read_crash(crash))
        return failures

    def _read_error(self, rank: int, error: BaseException) -> Failure:
        if isinstance(error, WorkerError):
            return error.failure
        step = heartbeat.step if (heartbeat := self.group.heartbeats.get(rank)) else None
        who = f"rank {rank} (pid {self.group.workers[rank].pid})"
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return Failure("memory", f"Ray killed {who} because its node ran out of memory", rank, step)
        return Failure("lost", f"{who} died", rank, step, traceback=str(error))

    def _with_rank(self, cause: Failure, failures: list[Failure]) -> Failure:
        """A fault of the network is a node's own only if no other node has one."""
        if cause.kind != "link":
            return cause
        ranks = sorted(one.rank for one in failures if one.kind == "link" and one.rank is not None)
        return replace(cause, rank=self._to_blame(ranks))

    def _to_blame(self, ranks: Sequence[int]) -> int | None:
        return rank_to_blame(ranks, [one.node_id for one in self.group.workers])

    def _with_nodes(self, failure: Failure) -> Failure:
        """Only after the roll call is it known whether a worker died alone."""
        if failure.kind in ("lost", "link", "peer", "ray") and (lost := self.fleet.lost(self.nodes)):
            return replace(failure, kind="node_lost", detail=f"{self._names(lost)} was lost")
        if failure.kind in ("lost", "link", "hang", "exception") and failure.rank is not None:
            return replace(failure, node_id=self.group.workers[failure.rank].node_id)
        return failure

    def _investigate(self, hang: Hang) -> Failure:
        workers, heartbeats = self.group.workers, self.group.heartbeats
        positions = {} if hang.silent else self.group.positions()
        stacks = self.agents.take_stacks({one.rank: (one.node_id, one.pid) for one in workers})
        ranks = awaited_ranks(len(workers), hang.silent, stacks, positions)
        absent = "No stack: its node did not answer.\n"
        report = [
            f"== rank {one.rank}{' (suspected)' * (one.rank in ranks)}, pid {one.pid}, "
            f"{self.fleet.name(one.node_id)}, last seen at {heartbeats.get(one.rank)}, "
            f"{positions.get(one.rank)}\n"
            f"{stacks.get(one.rank, absent)}"
            for one in sorted(workers, key=lambda one: one.rank not in ranks)
        ]
        kept = self.log.keep(f"hang-attempt-{self.number:04d}.txt", "\n".join(report))
        heartbeat = heartbeats.get(ranks[0] if ranks else 0)
        who = ", ".join(f"rank {rank}" for rank in ranks[:4]) + (" and others" if ranks[4:] else "")
        who = who or "the workers"
        detail = (
            f"{who} {'stopped answering' if hang.silent else 'made no progress'} for {hang.seconds:.0f} s"
        )
        detail += f" at step {heartbeat.step} ({heartbeat.phase})" if heartbeat else ""
        return Failure(
            "hang",
            detail + (f"; stacks are in {kept}" if kept else ""),
            self._to_blame(ranks),
            heartbeat.step if heartbeat else None,
        )

    def _names(self, nodes: Sequence[str]) -> str:
        return " and ".join(self.fleet.name(node) for node in nodes)


def _read_crash(crash: BaseException) -> Failure:
    cause = getattr(crash, "controller_failure", crash)
    line = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
    if isinstance(cause, StorageError | OSError) and not isinstance(cause, ray.exceptions.RayError):
        return Failure("storage", f"the driver could not use storage: {line}")
    if isinstance(cause, ElasticError):  # From the checkpoint manager, or a user's callback.
        return Failure("final", line, traceback="".join(traceback.format_exception(cause)), error=cause)
    return Failure(
        "ray", f"Ray could not run the workers: {line}", traceback="".join(traceback.format_exception(cause))
    )
