"""What each of Ray Train's workers runs, and the loop's view of Ray."""

import dataclasses
import importlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import ray
import ray.train
import ray.train.health

from elastic.checkpoint.memory.node import Memory
from elastic.checkpoint.offer import Commit, Offer
from elastic.cluster.nodes.stacks import offer_stack
from elastic.cluster.policy.hangs import Heartbeat, PhaseTimer
from elastic.cluster.runtime import scratch_folder
from elastic.cluster.worker import checkpoints
from elastic.cluster.worker.backend import join_process_group
from elastic.cluster.worker.failures import WorkerError, describe_exception
from elastic.cluster.worker.gates import Arrival, Gate, defect_of
from elastic.cluster.worker.shipping import Shipment
from elastic.runs.writer import Writer
from elastic.training.defects import Defects
from elastic.training.host import Outcome, Phase
from elastic.training.regroup import WorkerProcess

_process = WorkerProcess()
_pause, _handover = threading.Event(), threading.Event()


@dataclass(frozen=True)
class Assignment:
    job: bytes
    """Pickled apart, since reading it may need the shipment."""
    shipment: Shipment
    writer: Writer
    gates: str | None
    memories: Mapping[str, Memory]


def request_pause(handover: bool) -> None:
    """The driver calls this in each worker, beside the training thread."""
    (_handover if handover else _pause).set()


def warm_up() -> None:
    """For a standby. On a GPU node the fork server has had to leave DeepSpeed unimported."""
    importlib.import_module("elastic.training.worker")


def leave_attempt(training: threading.Thread, seconds: float, nudge: Callable[[], object]) -> None:
    _process.leave_attempt(training, seconds, nudge)
    _pause.clear()
    _handover.clear()


class RayHost:
    def __init__(self, attempt: int, gates: str | None, memories: Mapping[str, Memory]) -> None:
        self._attempt = attempt
        self.rank: int = ray.train.get_context().get_world_rank()
        self.node_id: str = ray.get_runtime_context().get_node_id()
        self.memories = memories
        self._gates = Path(gates) if gates else None
        self._training_thread = threading.get_ident()
        self._timer = PhaseTimer()
        self.defects = Defects()
        self._lock = threading.Lock()

    @property
    def step(self) -> int:
        return self._timer.heartbeat.step

    def offer(self) -> Offer:
        return checkpoints.get_offer()

    def wants_pause(self) -> bool:
        return _pause.is_set()

    def wants_handover(self) -> bool:
        return _handover.is_set()

    def report(self, commit: Commit) -> None:
        checkpoints.report(commit)

    def report_slow(self, slowdowns: Mapping[int, float]) -> None:
        with self._lock:
            self._timer.note_slow(slowdowns)

    def reached(self, phase: Phase, step: int) -> None:
        _process.check()
        in_foreground = threading.get_ident() == self._training_thread
        if self._gates:
            self._pass_gate(self._gates, phase, step, in_foreground)
            if phase == "step":
                self.defects.follow(defect_of(self._gates, self.node_id))
        with self._lock:
            _publish(
                self._timer.begin(time.monotonic(), phase, step) if in_foreground else self._timer.beat()
            )

    def _pass_gate(self, folder: Path, phase: Phase, step: int, in_foreground: bool) -> None:
        def yields() -> bool:
            # The ranks agree on leaving within a step.
            return phase == "step" and (self.wants_pause() or self.wants_handover())

        def keep_waiting() -> bool:
            _process.check()
            with self._lock:
                if in_foreground:
                    self._timer.end(time.monotonic())  # Time at a gate is no part of any phase.
                _publish(self._timer.beat())
            return not yields()

        gate = Gate(folder, phase)
        if gate.holds(self._attempt, step) and not yields():
            workers = ray.train.get_context().get_world_size()
            gate.wait(
                Arrival(self._attempt, step, self.rank, workers, os.getpid(), self.node_id, time.time()),
                keep_waiting,
            )


def _publish(heartbeat: Heartbeat) -> None:
    """This only stores the heartbeat. It travels with the answer to the next poll."""
    ray.train.health.report(dataclasses.asdict(heartbeat), step=heartbeat.step)


def run_worker(assignment: Assignment) -> Outcome:
    host = RayHost(assignment.writer.attempt, assignment.gates, assignment.memories)
    try:
        offer_stack(scratch_folder())
        _publish(PhaseTimer().heartbeat)
        assignment.shipment.unpack(scratch_folder())
        join_process_group()
        # Imported here, so that the driver, which imports this module, does not pay for DeepSpeed.
        from elastic.training.worker import train_worker

        with closing(host.defects):
            return train_worker(pickle.loads(assignment.job), assignment.writer, host)
    except BaseException as error:
        failure = describe_exception(error, host.rank, host.step)
        print(failure.traceback, file=sys.stderr, flush=True)
    # Out here, so that the error, which Ray keeps, does not lead back to the model through a traceback.
    raise WorkerError(failure)
