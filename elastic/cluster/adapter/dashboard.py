"""A run as Ray shows it: one Train run with all its attempts, in the dashboard's API and in Ray's metrics.

Ray Train keeps these records for one `fit()`, from a controller actor, and has no public way to write them.
Each of our attempts is a `fit()` of its own, so the driver writes them for the whole run.
"""

import logging
import queue
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import ray
from ray.train import DataConfig, RunConfig, ScalingConfig
from ray.train.v2._internal.state.schema import RunAttemptStatus, RunStatus
from ray.train.v2._internal.state.state_manager import TrainStateManager
from ray.train.v2._internal.state.util import mark_workers_dead

from elastic.cluster.driver.connection import RAY_THREAD
from elastic.cluster.driver.gauges import ControllerGauges, State
from elastic.cluster.runtime import UNCONFINED, on_node
from elastic.cluster.worker.backend import RendezvousConfig

End = Literal["FINISHED", "ERRORED", "ABORTED"]

_FLUSH_SECONDS = 30
_log = logging.getLogger(__name__)


class Dashboard:
    """No call waits for Ray but `close`, so showing a run never slows its recovery."""

    def __init__(self, run_id: str, name: str) -> None:
        self.run_id = run_id
        self._gauges = ControllerGauges(run_id, name)
        self._updates: queue.SimpleQueue[Callable[[_Records], None] | None] = queue.SimpleQueue()
        self._sender: threading.Thread | None = None
        self._scheduled_at = 0.0

    def open(self, run: RunConfig, scaling: ScalingConfig, began: float) -> None:
        """Until this is called there are only metrics, which suits a cluster with no dashboard."""
        # Ray warns of an option that it sets itself as it describes the run.
        warnings.filterwarnings("ignore", "`ExecutionOptions.exclude_resources` is deprecated")
        records = partial(_Records, self.run_id, run, scaling, began)
        self._sender = threading.Thread(target=self._send, args=(records,), name=RAY_THREAD, daemon=True)
        self._sender.start()

    def show(self, state: State, detail: str = "") -> None:
        self._gauges.state = state
        self._update(lambda records: records.set_run(state, detail))

    def attempt_began(self, attempt: int, workers: int, resources: Mapping[str, float]) -> None:
        self._scheduled_at = time.monotonic()
        self._update(lambda records: records.add_attempt(attempt, workers, resources))
        self.show("SCHEDULING", f"starting attempt {attempt}")

    def attempt_running(self, attempt: int, workers: Sequence[Any]) -> None:
        """`workers` are Ray Train's own records of them."""
        self._gauges.start_seconds += time.monotonic() - self._scheduled_at
        self._update(lambda records: records.set_workers(attempt, workers))
        self.show("RUNNING")

    def attempt_ended(self, attempt: int, end: End, detail: str) -> None:
        self._update(lambda records: records.end_attempt(attempt, end, detail))

    def close(self) -> None:
        self._gauges.close()
        if self._sender:
            self._updates.put(None)
            self._sender.join(_FLUSH_SECONDS)

    def _update(self, change: Callable[["_Records"], None]) -> None:
        if self._sender and self._sender.is_alive():
            self._updates.put(change)

    def _send(self, open_records: Callable[[], "_Records"]) -> None:
        try:
            records = open_records()
            while change := self._updates.get():
                change(records)
        except Exception:
            _log.exception("Ray's dashboard no longer follows this run")


@ray.remote(num_cpus=0, **UNCONFINED)
class ElasticDriver:
    """Stands in for the controller actor. It dies with the driver, and Ray then marks the run aborted."""


class _Records(TrainStateManager):
    def __init__(self, run_id: str, run: RunConfig, scaling: ScalingConfig, began: float) -> None:
        super().__init__()
        context, self._id = ray.get_runtime_context(), run_id
        place = {"label_selector": on_node(context.get_node_id()), "runtime_env": run.worker_runtime_env}
        self._driver = ElasticDriver.options(**place).remote()  # type: ignore[attr-defined]
        self.create_train_run(
            id=run_id,
            name=run.name,
            job_id=context.get_job_id(),
            controller_actor_id=self._driver._actor_id.hex(),
            controller_log_file_path=None,
            run_config=run,
            train_loop_config=None,
            scaling_config=scaling,
            backend_config=RendezvousConfig(),
            datasets={},
            dataset_config=DataConfig(),
        )
        self._runs[run_id].start_time_ns = int(began * 1e9)
        # A driver that was killed could not end its last attempt.
        for left in ray.get(self._state_actor.get_train_run_attempts.remote()).get(run_id, {}).values():
            if not left.status.is_terminal():
                self._end(left, "ABORTED", "its driver was lost")

    def set_run(self, state: State, detail: str) -> None:
        run = self._runs[self._id]
        run.status, run.status_detail = RunStatus[state], detail or None
        run.end_time_ns = time.time_ns() if run.status.is_terminal() else None
        self._create_or_update_train_run(run, block=True)

    def add_attempt(self, attempt: int, workers: int, resources: Mapping[str, float]) -> None:
        self.create_train_run_attempt(self._id, str(attempt), workers, dict(resources))

    def set_workers(self, attempt: int, workers: Sequence[Any]) -> None:
        self.update_train_run_attempt_running(self._id, str(attempt), list(workers))

    def end_attempt(self, attempt: int, end: End, detail: str) -> None:
        self._end(self._run_attempts[self._id].pop(str(attempt)), end, detail)

    def _end(self, attempt: Any, end: End, detail: str) -> None:
        attempt.status, attempt.status_detail = RunAttemptStatus[end], detail
        attempt.end_time_ns = time.time_ns()
        mark_workers_dead(attempt)
        self._create_or_update_train_run_attempt(attempt)
