"""A `TorchTrainer` that runs one attempt, at one size.

Its controller runs in a thread of the driver. As an actor it would live on the same node and die with the
driver just the same, and would cost each restart a process.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import ray
from ray.train import CheckpointConfig, Result, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

# Ray's controller and policies take no public subclass. Each class below says what it changes.
from ray.train.v2._internal.callbacks import BackendSetupCallback
from ray.train.v2._internal.callbacks.metrics import WorkerMetricsCallback
from ray.train.v2._internal.execution.controller import controller as controller_module
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.storage import StorageContext
from ray.train.v2._internal.execution.worker_group import worker_group as group_module

from elastic.checkpoint.retention import Keeper
from elastic.cluster.adapter.callbacks import for_one_attempt
from elastic.cluster.adapter.checkpoints import RetainingCheckpointManager
from elastic.cluster.adapter.core import replaced
from elastic.cluster.adapter.group import Observer, Placement, group_on
from elastic.cluster.filesystem import as_filesystem
from elastic.cluster.worker.backend import RendezvousConfig
from elastic.runs.storage import Folder
from elastic.runs.writer import Writer

DRIVER_SETTINGS = {
    # The driver reads drain notices itself, and owns its own logging and that of the workers.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": "inf",
    # The nodes were counted a moment ago: if they have no room now, count again.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
}
_ANSWER_SECONDS = 0.1
"""A worker that takes longer is heard at a later poll."""
_ENDING_SECONDS = 0.02
"""Once one worker has ended, the others are about to, and a dead one is not waited for."""


@dataclass(frozen=True)
class TrainRun:
    """What all of a driver's attempts share, and so what makes them one run to Ray Train."""

    run_id: str
    folder: Folder
    config: RunConfig
    keeper: Keeper
    callbacks: Sequence[Any]


class AttemptTrainer(TorchTrainer):
    def __init__(
        self,
        function: Callable[[], Any],
        run: TrainRun,
        writer: Writer,
        placement: Placement,
        observer: Observer,
    ) -> None:
        self._run, self._writer, self._placement, self._observer = run, writer, placement, observer
        super().__init__(
            function,
            torch_config=RendezvousConfig(),
            scaling_config=scaling_config(len(placement.seats), placement.seats[0].resources),
            run_config=run.config,
        )
        # Ray draws an id for each `fit()`. Callbacks and metrics should see one for the run.
        object.__setattr__(self.train_run_context, "run_id", run.run_id)

    def _create_default_callbacks(self) -> list[Any]:
        # Ray's others serve Ray Data, change the directory or the visible GPUs, or tidy up after an actor.
        return [
            BackendSetupCallback(self.backend_config),
            WorkerMetricsCallback(self.train_run_context),
            *for_one_attempt(self._run.callbacks, self.train_run_context),
        ]

    def _initialize_and_run_controller(self, **arguments: Any) -> Result:
        run = self._run
        arguments["scaling_policy"] = _FixedSize(self.scaling_config)
        arguments["failure_policy"] = _DriverDecides(self._observer)
        _this_fit.manager = partial(RetainingCheckpointManager, run.keeper, self._writer, run.folder)
        _this_fit.barrier = self._placement.barrier
        controller = _Controller(self._placement, self._observer, **arguments)
        asyncio.run(controller.run())
        return controller.get_result()


def run_config(folder: Folder, checkpoints: CheckpointConfig, runtime_env: Mapping[str, Any]) -> RunConfig:
    filesystem, path = as_filesystem(folder)
    storage, _, name = path.rstrip("/").rpartition("/")
    return _UnprobedRunConfig(
        name=name,
        storage_path=storage or "/",
        storage_filesystem=filesystem,
        checkpoint_config=checkpoints,
        worker_runtime_env=dict(runtime_env),
    )


def scaling_config(workers: int | tuple[int, int], worker: Mapping[str, float]) -> ScalingConfig:
    return ScalingConfig(num_workers=workers, use_gpu="GPU" in worker, resources_per_worker=dict(worker))


class _UnprobedRunConfig(RunConfig):
    """Ray's probe has no retries, and needs rights above the run's prefix. The nodes' agents do its job."""

    @cached_property
    def storage_context(self) -> StorageContext:
        return StorageContext(self.storage_path, self.name, self.storage_filesystem, read_only=True)


class _FixedSize(FixedScalingPolicy):
    """With no word to the autoscaling coordinator, whose counts are stale and outlive a killed driver."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _DriverDecides(FailurePolicy):
    """`FailureConfig` can only count failures. The driver asks what caused each, and which node to blame."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def make_decision(self, training_failed_error: Exception) -> FailureDecision:
        # The first error to arrive is often only the echo of another, so polls go on until the driver aborts.
        by_workers = isinstance(training_failed_error, ray.train.WorkerGroupError)
        return FailureDecision.NOOP if by_workers and not self._observer.aborted else FailureDecision.RAISE


class _Controller(controller_module.TrainController):
    """Polls at the observer's pace, and at once as a worker ends. A fixed interval is slow or else costly."""

    def __init__(self, placement: Placement, observer: Observer, **arguments: Any) -> None:
        self._observer = observer
        self.worker_group_cls = group_on(placement, observer)
        self._next_poll = 0.0
        self._ends: list[Any] | None = None
        super().__init__(**arguments)

    def _sleep_until_poll(self) -> bool:
        """Whether a worker has ended."""
        workers, seconds = self._worker_group.get_workers(), max(0, self._next_poll - time.monotonic())
        if self._ends is None:
            self._ends = [worker.actor.await_end.remote() for worker in workers]
        if not self._ends:
            time.sleep(min(seconds, _ENDING_SECONDS))
        elif ray.wait(self._ends, timeout=seconds)[0]:
            self._ends = []
        return not self._ends

    async def _poll_workers(self) -> Any:
        ending = self._sleep_until_poll()
        if self._observer.aborted:
            raise ray.train.ControllerError(InterruptedError("the driver ended the attempt"))
        status = self._worker_group.poll_status(timeout=_ENDING_SECONDS if ending else _ANSWER_SECONDS)
        workers = status.worker_statuses
        self._next_poll = time.monotonic() + self._observer.polled(
            {rank: one.health_report.metrics for rank, one in workers.items() if one.health_report},
            # A poll that failed is wrapped, and what it failed with is what counts.
            {rank: getattr(error, "health_check_failure", error) for rank, error in status.errors.items()},
            busy=any(one.training_report for one in workers.values()),
        )
        return status


_this_fit = threading.local()
"""An attempt's thread may still be winding down while the next one starts."""


@contextlib.contextmanager
def our_classes_in_ray_train() -> Iterator[None]:
    """Must be open while an `AttemptTrainer` runs. Ray names both classes outright, so both are patched.

    Its own checkpoint manager would fail on a torn index before it could be replaced. The actor behind
    `report` has been started ahead of time. Other threads' trainers get Ray's own.
    """
    rays_manager, rays_barrier = controller_module.CheckpointManager, group_module.SynchronizationActor

    def manager(**arguments: Any) -> Any:
        return getattr(_this_fit, "manager", rays_manager)(**arguments)

    class Barrier:
        @staticmethod
        def options(**options: Any) -> Any:
            if not hasattr(_this_fit, "barrier"):
                return rays_barrier.options(**options)
            return SimpleNamespace(remote=lambda **_: _this_fit.barrier)

    with (
        replaced(controller_module, "CheckpointManager", manager),
        replaced(group_module, "SynchronizationActor", Barrier),
    ):
        yield
