"""Ray Train's checkpoint manager, with our retention policy in place of its "best K and the latest"."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray.train

# Ray has no public way to change what is kept, nor to rebuild its index, which it writes in place.
from ray.train._internal.session import _TrainingResult
from ray.train.v2._internal.execution.checkpoint.checkpoint_manager import CheckpointManager

from elastic.checkpoint.offer import Commit
from elastic.checkpoint.retention import Keeper
from elastic.cluster.worker.checkpoints import SCORE, OfferedCheckpoint, checkpoint_at, metrics_of, name_of
from elastic.config.training import CheckpointConfig
from elastic.errors import StorageError
from elastic.runs.storage import Folder
from elastic.runs.writer import Writer

_log = logging.getLogger(__name__)


def checkpoint_config(policy: CheckpointConfig) -> ray.train.CheckpointConfig:
    """As much of the policy as Ray has words for. The other `keep_` rules only ever add to it."""
    return ray.train.CheckpointConfig(
        num_to_keep=policy.keep_best or None, checkpoint_score_attribute=SCORE, checkpoint_score_order="min"
    )


class RetainingCheckpointManager(CheckpointManager):
    """Serves one attempt. The keeper outlives it, so that a restart reads no manifest twice."""

    def __init__(self, keeper: Keeper, writer: Writer, folder: Folder, **arguments: Any) -> None:
        self._keeper, self._writer, self._folder = keeper, writer, folder
        super().__init__(**arguments)

    def _maybe_load_state_from_storage(self) -> None:
        """From the manifests. Ray's own index can tear, so it is written and never read."""
        self._offer = self._keeper.begin_attempt(self._writer)
        self._update_index()

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        arguments: dict[str, list[Any]] = super().before_init_train_context(workers)
        if latest := self.latest_checkpoint_result:
            arguments["checkpoint"] = [OfferedCheckpoint(latest.checkpoint, self._offer)] * len(workers)
        return arguments

    def after_worker_group_poll_status(self, status: Any) -> None:
        """A worker that has reached a step, or its end, has restored."""
        beats = (one.health_report for one in status.worker_statuses.values())
        if status.finished or any(beat and beat.step for beat in beats):
            with _riding_out_outages():
                if self._keeper.follow_restore(self._writer):
                    self._update_index()

    def register_checkpoint(self, training_report: Any) -> None:
        self._current_report_index += 1
        with _riding_out_outages():
            self._keeper.register(self._writer, name_of(training_report.checkpoint))
            self._update_index()
        self._notify()

    def _update_index(self) -> None:
        """`ray.train.Result.from_path` reads it."""
        if self._keeper.writer != self._writer:
            return
        self._checkpoint_results = [
            _TrainingResult(
                checkpoint_at(self._storage_context, one.name), metrics_of(Commit.of(one.name, one.manifest))
            )
            for one in self._keeper.checkpoints
            if one.kept_for
        ]
        results = self._checkpoint_results
        self._latest_checkpoint_result = results[-1] if results else None
        self._checkpoint_to_report_index = {one.checkpoint: index for index, one in enumerate(results)}
        with _riding_out_outages():
            name = self._storage_context.checkpoint_manager_snapshot_path.rpartition("/")[2]
            self._folder.write(name, self._save_state().encode())


@contextmanager
def _riding_out_outages() -> Iterator[None]:
    """The workers need not stop for them: the next commit makes up for what was missed."""
    try:
        yield
    except StorageError as error:
        _log.warning("the list of checkpoints is not up to date: %s", error)
