"""The driver: the process that holds a run's lease, and records its attempts and its end.

How an attempt's workers start is the host's business: `local/` starts processes, and `cluster/` asks Ray.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from elastic.checkpoint.catalog import Catalog, Survey
from elastic.checkpoint.manifest import Retention
from elastic.checkpoint.retention import Keeper
from elastic.checkpoint.takeover import take_over
from elastic.errors import (
    DamagedCheckpointError,
    ElasticError,
    StorageError,
    TrainingFailedError,
)
from elastic.runs.events import AttemptBegan, AttemptEnded, Reason, RunEnded
from elastic.runs.formats import damaged
from elastic.runs.holders import cause_of
from elastic.runs.lease import Lease
from elastic.runs.run import Run
from elastic.runs.writer import Writer
from elastic.training.setup.job import Job

_log = logging.getLogger(__name__)


class ClusterLostError(TrainingFailedError):
    """The fault is not the run's, so the run is left as a dead driver would leave it."""


@dataclass(frozen=True)
class Driver:
    job: Job
    run: Run
    lease: Lease
    keeper: Keeper
    created: float
    """When the run was."""

    def first_reason(self) -> Reason:
        """A driver that lived to the end of its last attempt recorded the end of the run."""
        history = self.run.history()
        if not history.last_attempt:
            return "start"
        return "resume" if isinstance(history.last(AttemptBegan, RunEnded), RunEnded) else "driver_lost"

    def after(self, step: int) -> "Driver":
        """With the job of the step after this one, which amendments may have made another."""
        job = self.job.after(self.run, step)
        if job.config.checkpoint != self.job.config.checkpoint:
            _take_over(self.run, self.lease, job)
        return replace(self, job=job)

    def begin_attempt(self, workers: int, reason: Reason, detail: str = "") -> Writer:
        generation = self.lease.generation
        self.run.mend()
        return Writer(generation, self.run.begin_attempt(generation, workers, reason, detail))

    def end_attempt(self, writer: Writer, detail: str) -> None:
        self.run.append(AttemptEnded(attempt=writer.attempt, detail=detail), writer.generation)

    def end_run(self, state: Literal["finished", "stopped", "failed"], step: int, detail: str) -> None:
        try:
            self.run.append(RunEnded(state=state, step=step, detail=detail), self.lease.generation)
        except StorageError as error:
            self.lease.trouble = cause_of(error)
            raise


@contextlib.contextmanager
def driving(
    job: Job, warn: Callable[[str], None] = _log.warning, *, takes_amendments: bool = False
) -> Iterator[Driver]:
    """Take the lease, and create the run or check that the job continues it. An error is recorded.

    Damaged records are mended from their spare copies. With no copy, nothing is written.
    """
    run = Run(job.config.run_location, warn)
    with Lease.acquire(run, takes_amendments=takes_amendments) as lease:
        run.check_made()
        _check_length(run)
        job.register(run)
        run.mend()
        survey = _take_over(run, lease, job)
        driver = Driver(job, run, lease, Keeper(run, known=survey.manifests), run.require_record().created)
        try:
            yield driver
        except ClusterLostError:
            raise
        except Exception as error:
            with contextlib.suppress(ElasticError):
                run.check_journal()  # A new entry must not take the place of one that is lost.
                if not is_finished(run):
                    detail = str(error) if isinstance(error, ElasticError) else repr(error)
                    driver.end_run("failed", Keeper(run).durable_step(), detail.split("\n\n")[0])
            raise


def _take_over(run: Run, lease: Lease, job: Job) -> Survey:
    policy = Retention.model_validate(job.config.checkpoint, from_attributes=True)
    return take_over(Catalog(run), lease.generation, policy, run.warn or _log.warning)


def _check_length(run: Run) -> None:
    """In format 1 the record has no checksum, and is about to get one. A checkpoint's copy has one."""
    record = run.record()
    if record and not record.is_checked and (latest := Catalog(run).latest()):
        with contextlib.suppress(DamagedCheckpointError):
            if (steps := Job.from_checkpoint(run, latest).steps) != record.steps:
                cause = f"its steps are {record.steps}, and those in {latest.name} are {steps}"
                raise damaged(run.folder / "run.json", cause)


def needs_no_driver(run: Run) -> bool:
    """Whether it is finished, and has nothing that a driver should mend or tell of."""
    if not is_finished(run):
        return False
    run.require_record()
    run.check_journal()
    Catalog(run).survey()
    return not run.damage


def is_finished(run: Run) -> bool:
    ended = run.history().ended
    return ended is not None and ended.state == "finished"
