"""The loop of attempts: find room, run the workers, judge what ended them, and go on."""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from ray import cloudpickle

from elastic.cluster.adapter.dashboard import Dashboard
from elastic.cluster.adapter.train import TrainRun
from elastic.cluster.driver.attempt import Attempt, Ending
from elastic.cluster.driver.group import Group
from elastic.cluster.driver.logs import RunLog
from elastic.cluster.driver.steering import Steering
from elastic.cluster.driver.stopping import StopRequests
from elastic.cluster.nodes.agents import Agents
from elastic.cluster.nodes.crew import Crew
from elastic.cluster.nodes.fleet import Fleet
from elastic.cluster.nodes.storage_mark import StorageMark
from elastic.cluster.policy.bad_nodes import SlowNodes, WrongNodes
from elastic.cluster.policy.retries import OF_MACHINES, Failure, Retries
from elastic.cluster.policy.sizes import Growth, largest_size
from elastic.cluster.policy.strikes import Strikes
from elastic.cluster.worker.gates import GATES_VARIABLE
from elastic.cluster.worker.host import Assignment
from elastic.cluster.worker.shipping import Shipment
from elastic.errors import (
    ConfigError,
    DamagedTokensError,
    DataError,
    ElasticError,
    LeaseLostError,
    StorageError,
    TrainingFailedError,
)
from elastic.operations.steering.memory import lower_micro_batch
from elastic.runs.course import described
from elastic.runs.events import Reason, Restored, RunEnded
from elastic.runs.preparation import PreparationStoppedError
from elastic.runs.progress import set_waiting
from elastic.training.driver import Driver
from elastic.training.setup.job import Job

_FIRST_ARRIVALS_SECONDS = 60
"""At the start, how long nodes that are still warming up are waited for, rather than grown into later."""

_log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class Supervisor:
    driver: Driver
    shipment: Shipment
    train_run: TrainRun
    dashboard: Dashboard
    crew: Crew
    fleet: Fleet
    agents: Agents
    mark: StorageMark
    strikes: Strikes
    growth: Growth
    slow_nodes: SlowNodes
    wrong_nodes: WrongNodes
    retries: Retries
    stop: StopRequests
    steering: Steering
    log: RunLog
    mend_data: Callable[[Job], Job]
    """Prepares the job again, which makes what the token store has lost."""
    _size: int = 0
    _waiting: str | None = None
    _unsaved: bool = False
    """Whether the last attempt left steps that only the copies in memory hold."""

    def run(self) -> None:
        """Until the run is recorded as finished or stopped. Anything else is raised."""
        try:
            self.retries.note_progress(self._persist(self.train_run.keeper.durable_step))
            self._persist(self.mark.place)
            self.wrong_nodes.remember(self._persist(self.driver.run.history).wrong_nodes)
            with contextlib.closing(self.crew):
                ended = self._attempts()
            self._say(None)
            self.train_run.keeper.close()
            self._persist(lambda: self.driver.end_run(ended.state, ended.step, ended.detail))
        except Exception as error:
            self.dashboard.show("ERRORED", str(error))
            raise
        self.dashboard.show("FINISHED" if ended.state == "finished" else "ABORTED", ended.detail)

    def _attempts(self) -> RunEnded:
        reason, detail = self._persist(self.driver.first_reason), ""
        self._persist(self._follow_course)
        while nodes := self._await_room():
            last_chance = bool(self.stop.cause)
            ending = self._attempt(nodes, reason, detail)
            outcome, failure = ending.outcome, ending.failure
            self._unsaved = not last_chance and self._leaves_unsaved(ending)
            if failure:
                self._take_stock()
            if outcome and outcome.kind == "finished":
                return RunEnded(state="finished", step=outcome.step, detail=outcome.detail)
            if outcome and outcome.kind == "rolled_back":
                self.retries.note_rollback(outcome.step)
                self.strikes.note_progress()
                reason, detail = "rollback", outcome.detail
            elif outcome and outcome.kind == "corrupted":
                self.retries.note_rollback(outcome.step)
                self._answer_mismatch()
                reason, detail = "corruption", outcome.detail
            elif failure and self._lowers_micro_batch(failure):
                reason = "amend"
            elif failure and not _is_preemption(ending):
                reason, detail = failure.reason, failure.detail
                self._back_off(self._mended(failure))
            elif ending.planned:
                reason, detail = ending.planned
            elif outcome:
                reason = "amend"
            if outcome and not self._unsaved:
                self._persist(partial(self._follow_course, outcome.step))
            if reason == "amend":
                job = self.driver.job
                detail = described(job.course.amendments[job.stage - 1]) if job.stage else ""
            self.dashboard.show(
                "RESIZING" if reason in ("grow", "preempted", "slow") else "RESTARTING", detail
            )
        step = self._persist(self.train_run.keeper.durable_step)
        return RunEnded(state="stopped", step=step, detail=f"stopped by {self.stop.cause}")

    def _follow_course(self, step: int | None = None) -> None:
        """Record the amendment that waits, if one does, and take up the config of the step after `step`."""
        run, keeper = self.driver.run, self.train_run.keeper
        if self.steering.is_asked:
            self.steering.serve(self.driver.lease.generation, step := keeper.durable_step())
        if run.history().revisions:
            self.driver = self.driver.after(keeper.durable_step() if step is None else step)
            config = self.driver.job.config
            self.fleet.share_out(config.train.micro_batches)
            self.growth.share_out(config.train.micro_batches)
            self.slow_nodes.share_out(config.train.micro_batches)
            self.retries.note_config(config)

    def _lowers_micro_batch(self, failure: Failure) -> bool:
        """Not when the memory ran out before the first step, which no batch has a part in."""
        if failure.kind != "memory" or not failure.step:
            return False
        if not self.retries.is_short_of_memory(failure):
            return False
        step, cause = self._persist(self.train_run.keeper.durable_step), "the workers ran out of memory"
        if lowered := self._persist(partial(lower_micro_batch, self.driver, step, cause)):
            self._persist(partial(self._follow_course, step))
        return lowered

    def _leaves_unsaved(self, ending: Ending) -> bool:
        if ending.outcome:
            return ending.outcome.kind == "handed_over"
        if ending.failure:
            copies = self.driver.job.config.checkpoint.copy_every != "never"
            return copies and ending.failure.kind in OF_MACHINES
        return self._unsaved

    def _attempt(self, nodes: list[str], reason: Reason, detail: str) -> Ending:
        job, size = self.driver.job, len(nodes)
        writer = self._persist(lambda: self.driver.begin_attempt(size, reason, detail))
        _log.info("attempt %d begins with %d workers: %s %s", writer.attempt, size, reason, detail)
        self.dashboard.attempt_began(writer.attempt, size, self.fleet.worker)
        self.growth.resized(time.monotonic(), self._size or size, size)
        self._size = size
        self.fleet.hold(nodes)
        group = Group(size, job.config.cluster)
        gates, memories = os.environ.get(GATES_VARIABLE), self.agents.lend_memory(nodes)
        group.start(
            Assignment(cloudpickle.dumps(job), self.shipment, writer, gates, memories),
            self.train_run,
            self.crew.assemble(nodes, self.fleet.worker, self.fleet.barrier_node(nodes)),
        )
        ending = Attempt(
            writer.attempt,
            nodes,
            group,
            self.crew,
            self.fleet,
            self.agents,
            self.dashboard,
            job.config.cluster,
            self.growth,
            self.slow_nodes,
            self.stop,
            self.steering,
            self.driver.lease,
            self.log,
            must_save=self._unsaved,
        ).watch()
        if not group.workers:
            self._give_room_back()  # They never got their room, so it may be someone else's now.
        summary, failure = _summary(ending), ending.failure
        _log.info("attempt %d ended: %s\n%s", writer.attempt, summary, failure.traceback if failure else "")
        self.dashboard.attempt_ended(
            writer.attempt, "ERRORED" if failure else "FINISHED" if ending.outcome else "ABORTED", summary
        )
        with contextlib.suppress(StorageError):
            self.driver.end_attempt(writer, summary)
        return ending

    def _await_room(self) -> list[str]:
        """A node for each worker. If asked to stop: none, unless there is something to save and room now."""
        first, began = not self._size, time.monotonic()
        while not self.stop.cause:
            if self.driver.lease.lost:
                raise LeaseLostError(f"another driver has taken over {self.driver.run.location}")
            if self.steering.is_asked and not self._unsaved:
                self._persist(self._follow_course)
            config = self.driver.job.config
            self.fleet.survey()
            nodes, waited = self.fleet.placement(), time.monotonic() - began
            if first:
                self.agents.refuse_unfit(has_room=bool(nodes))
            arriving = bool(self.agents.arriving()) and waited < _FIRST_ARRIVALS_SECONDS
            shunned = any(self.strikes.is_shunned(node, time.monotonic()) for node in nodes)
            could_be_better = shunned or (
                first and len(nodes) < largest_size(config.cluster, config.train.micro_batches)
            )
            if nodes and not (arriving and could_be_better):
                self._say(None)
                return nodes
            if waited > 1 and not arriving:
                self._give_room_back()
                self._say(self.fleet.shortfall())
            self.agents.await_answer(0.25)
        return self.fleet.placement() if self._unsaved and not self.stop.at_once else []

    def _answer_mismatch(self) -> None:
        rewound, fleet = self._persist(self.driver.run.history).rewinds[-1], self.fleet
        assert rewound.mismatch
        if not self.wrong_nodes.note(
            rewound.mismatch, rewound.step, fleet.placement_without, fleet.with_capacity()
        ):
            raise TrainingFailedError(
                f"{rewound.cause}\nAudits keep failing, and no node can be left out to stop that. The run is "
                f"clean at step {rewound.step}. Replace the machine, or hide its bad GPU with "
                "CUDA_VISIBLE_DEVICES, and run the same command. If the task itself gives other results on "
                "other ranks, set guard.audit_every=0."
            )

    def _give_room_back(self) -> None:
        self.crew.close()
        self.fleet.hold([])

    def _mended(self, failure: Failure) -> Failure:
        """Damaged tokens end the run only if they cannot be made again. They count as a fault of storage."""
        if not isinstance(failure.error, DamagedTokensError):
            return failure
        try:
            self.driver = replace(self.driver, job=self._persist(partial(self.mend_data, self.driver.job)))
        except PreparationStoppedError:
            pass
        except (ConfigError, DataError) as error:
            if isinstance(error, DamagedTokensError):
                raise
            found = str(failure.error).partition("; ")[0]
            raise DamagedTokensError(f"{found}, and it cannot be made again: {error}") from None
        return replace(failure, kind="storage", error=None, node_id=None)

    def _take_stock(self) -> None:
        """Of what an attempt recorded before it failed."""
        with contextlib.suppress(StorageError):
            saved = self.retries.note_progress(self.train_run.keeper.durable_step())
            history = self.driver.run.history()
            self.wrong_nodes.remember(history.wrong_nodes)
            restored = history.last(Restored)
            if (restored and self.retries.note_recovery(restored.oldest_step)) or saved:
                self.strikes.note_progress()

    def _back_off(self, failure: Failure) -> None:
        verdict = self.retries.judge(failure, avoidable=self._blame(failure.node_id))
        if isinstance(verdict, ElasticError):
            raise verdict
        if verdict:
            self._say(f"{failure.detail}; trying again in {verdict:.0f} s")
            deadline = time.monotonic() + verdict
            while time.monotonic() < deadline and not self.stop.cause:
                time.sleep(0.1)
            if self._size:
                self.fleet.roll_call()

    def _blame(self, node_id: str | None) -> bool:
        """Whether the run will now do without that node."""
        if node_id is None:
            return False
        now = time.monotonic()
        self.strikes.blame(node_id, now)
        avoided = self.strikes.is_shunned(node_id, now) and self.fleet.can_do_without(node_id)
        if avoided:
            _log.warning("%s keeps failing, and is left out for now", self.fleet.name(node_id))
        return avoided

    def _persist(self, action: Callable[[], T]) -> T:
        """The driver's own use of storage rides out an outage on the same budget as the workers'."""
        while True:
            try:
                return action()
            except StorageError as error:
                if self.stop.cause:
                    raise
                self._take_stock()
                self._back_off(Failure("storage", f"the driver could not use storage: {error}"))

    def _say(self, waiting: str | None) -> None:
        if waiting != self._waiting:
            _log.info("%s", waiting or "no longer waiting")
            if waiting:
                self.dashboard.show("SCHEDULING", waiting)
            with contextlib.suppress(StorageError):
                set_waiting(self.driver.run, waiting)
                self._waiting = waiting


def _is_preemption(ending: Ending) -> bool:
    """A node that was announced as going, and went before the save was done."""
    vanished = ending.failure is not None and ending.failure.kind in OF_MACHINES
    return vanished and ending.planned is not None and ending.planned[0] == "preempted"


def _summary(ending: Ending) -> str:
    if ending.failure:
        return ending.failure.detail
    if ending.outcome:
        kind = ending.outcome.kind.replace("_", " ")
        return f"{kind} at step {ending.outcome.step}" + (f": {ending.planned[1]}" if ending.planned else "")
    return "ended without a save"
