"""Ray Train's worker, made to serve one `fit()` after another."""

import contextlib
import threading
from dataclasses import replace
from typing import Any

import ray

# Ray Train ends a worker with its `fit()`, so it has no public way to clear one for the next.
from ray.train.v2._internal.execution.context import get_train_context, set_train_context
from ray.train.v2._internal.execution.worker_group.worker import RayTrainWorker

from elastic.cluster.worker import host
from elastic.cluster.worker.seat import Seating
from elastic.training.regroup import NotReusableError


@ray.remote(num_cpus=0, concurrency_groups={"watch": 1})
class ReusableWorker(RayTrainWorker):
    """It reserves nothing itself, so that it can stand by on a full node. Its seat holds the resources."""

    def take_seat(self, seating: Seating) -> Any:
        seating.take()
        return replace(self.get_metadata(), accelerator_ids={"GPU": [*seating.gpu_ids]})

    @ray.method(concurrency_group="watch")
    def await_end(self) -> None:
        """Returns as the training function ends and fails as the process dies, both well before a poll."""
        if thread := _training_thread():
            thread.join()

    def leave_attempt(self, seconds: float) -> str | None:
        """Why this process cannot serve again, if it cannot."""
        try:
            # A thread that is reporting waits for the queue that polls would have emptied.
            if thread := _training_thread():
                host.leave_attempt(thread, seconds, nudge=self.clear_result_queue)
        except NotReusableError as error:
            return str(error)
        self.shutdown()
        set_train_context(None)
        return None


def _training_thread() -> threading.Thread | None:
    with contextlib.suppress(RuntimeError):  # There is no context between attempts.
        thread: threading.Thread | None = get_train_context().execution_context.training_thread_runner._thread
        return thread
    return None
