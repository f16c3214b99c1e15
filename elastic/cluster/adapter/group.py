"""Ray Train's worker group, on processes and room that it is lent and does not end."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

import ray

# Ray's worker group starts and kills its own actors, and takes no public subclass.
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError
from ray.train.v2._internal.execution.checkpoint.sync_actor import SynchronizationActor
from ray.train.v2._internal.execution.worker_group.state import WorkerGroupState, WorkerGroupStateBuilder
from ray.train.v2._internal.execution.worker_group.worker import Worker
from ray.train.v2._internal.execution.worker_group.worker_group import WorkerGroup

from elastic.cluster.worker.seat import Seating

_GLANCE_SECONDS = 0.1


@dataclass(frozen=True)
class Seat:
    room: Any
    """A placement group of one bundle."""
    resources: Mapping[str, float]
    gpu_ids: Any
    """A reference to them, if the room has a GPU."""
    actor: Any = None
    predecessor: int | None = None
    """The pid of the process that this one takes the seat from."""


@dataclass(frozen=True)
class Placement:
    """An attempt's processes."""

    seats: Sequence[Seat]
    barrier: Any
    """The actor behind `ray.train.report`."""


def start_barrier(**options: Any) -> Any:
    return SynchronizationActor.options(**options).remote()


class WorkerHandle:
    def __init__(self, rank: int, worker: Worker) -> None:
        self.rank, self.pid, self.node_id = rank, worker.metadata.pid, worker.metadata.node_id
        self.actor: Any = worker.actor
        self.record = replace(worker)
        """What Ray's dashboard shows of it."""
        self._lent = worker

    def call(self, function: Callable[[], object]) -> Any:
        """Run beside the training thread. Does not wait."""
        return self.actor.execute.remote(function)

    def take_back(self) -> None:
        """A `fit()` may wind down beside the next, and must not poll that one's reports away."""
        self._lent.actor = _TakenBack()


class _TakenBack:
    def __getattr__(self, name: str) -> NoReturn:
        raise InterruptedError("the driver ended the attempt")

    def __repr__(self) -> str:
        return "(in another attempt)"


class Observer(Protocol):
    """Called from the thread that runs `fit()`."""

    aborted: bool

    def started(self, workers: Sequence[WorkerHandle]) -> None: ...

    def polled(self, health: Mapping[int, Any], errors: Mapping[int, BaseException], busy: bool) -> float:
        """`busy` says that a checkpoint was reported. Returns the seconds until the next poll."""


def group_on(placement: Placement, observer: Observer) -> type:
    class BorrowingGroup(WorkerGroup):
        def _start_impl(self, worker_group_state_builder: Any) -> None:
            super()._start_impl(_Builder())

        def _create_placement_group(self, *arguments: Any) -> Any:
            return _Rooms(placement.seats, observer)

        def _create_workers(self, *arguments: Any, **options: Any) -> list[Worker]:
            return self._assign_worker_ranks(_seated(placement.seats))

        def _init_train_context_on_workers(
            self, workers: list[Worker], sync_actor: Any, train_context_args: Mapping[str, list[Any]]
        ) -> None:
            observer.started([WorkerHandle(rank, worker) for rank, worker in enumerate(workers)])
            # Ray's own method would ask for the controller's actor, and there is none.
            calls = [
                worker.actor.init_train_context.remote(
                    train_run_context=self._train_run_context,
                    distributed_context=worker.distributed_context,
                    synchronization_actor=sync_actor,
                    storage_context=self._storage_context,
                    worker_callbacks=self._worker_callbacks_to_propagate,
                    controller_actor=None,
                    **{name: values[rank] for name, values in train_context_args.items()},
                )
                for rank, worker in enumerate(workers)
            ]
            ray.get(calls)

    return BorrowingGroup


def _seated(seats: Sequence[Seat]) -> list[Worker]:
    try:
        answers = []
        for seat in seats:
            gpu_ids = ray.get(seat.gpu_ids) if seat.gpu_ids else []
            answers.append(
                seat.actor.take_seat.remote(Seating(seat.resources["CPU"], gpu_ids, seat.predecessor))
            )
        described = zip(seats, ray.get(answers), strict=True)
    except ray.exceptions.RayError as error:
        raise WorkerGroupStartupFailedError(f"a worker did not start: {error}") from error
    return [Worker(seat.actor, metadata, dict(seat.resources)) for seat, metadata in described]


@dataclass(frozen=True)
class _Rooms:
    """Stands where Ray has the handle of the group's one placement group."""

    seats: Sequence[Seat]
    observer: Observer
    placement_group = None

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        for seat in self.seats:
            while not seat.room.wait(_GLANCE_SECONDS):
                if self.observer.aborted or time.monotonic() > deadline:
                    return False
        return True

    def shutdown(self) -> None:
        pass


class _State(WorkerGroupState):
    def shutdown(self) -> None:
        pass


class _Builder(WorkerGroupStateBuilder):
    def build(self) -> WorkerGroupState:
        return _State(**vars(super().build()))
