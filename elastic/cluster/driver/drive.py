"""Starting a run, or resuming it, or finding it finished."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from elastic.cluster.driver.connection import (
    STORAGE_FAILED_EARLY,
    check_placement,
    connect,
    in_ray_job,
)
from elastic.cluster.driver.job_folder import own_job_folder
from elastic.cluster.driver.logs import RunLog
from elastic.cluster.driver.preparing import prepare_job
from elastic.cluster.driver.stopping import StopRequests
from elastic.cluster.worker.shipping import pack
from elastic.config.schema import RunConfig
from elastic.data.tokenising.workers import Progress
from elastic.errors import ElasticError, StorageError
from elastic.reports.status import RunStatus, read_status, stopped_while_preparing
from elastic.runs.preparation import Preparation, PreparationStoppedError
from elastic.runs.run import Run
from elastic.runs.storage import Folder
from elastic.training.callbacks import Callback
from elastic.training.driver import driving, is_finished, needs_no_driver
from elastic.training.setup.job import Job


def drive(
    config: RunConfig,
    *,
    prepared: Job | None = None,
    on_prepare: Progress | None = None,
    on_start: Callable[[Run], None] | None = None,
    on_warning: Callable[[str], None] = lambda text: None,
    callbacks: Sequence[object] = (),
    stop_cause: Callable[[], str | None] = lambda: None,
) -> RunStatus:
    """Train until the run is finished or stopped; raise an ElasticError if it cannot be.

    `on_prepare` hears how far tokenising has come. `on_start` is called once the run exists and is ours.
    `callbacks` are the workers' or Ray Train's. The run saves and stops once `stop_cause` gives a cause.
    `prepared` is the config's job, if the caller has made it.
    """
    of_workers = tuple(one for one in callbacks if isinstance(one, Callback))
    of_ray = [one for one in callbacks if not isinstance(one, Callback)]
    check_placement(config)
    with own_job_folder(), contextlib.ExitStack() as held:
        with _marking_storage_failures():
            preparation = held.enter_context(Preparation(Folder(config.run_location)))
            try:
                job = prepared or prepare_job(config, preparation.check, on_prepare, on_warning)
                job = replace(job, callbacks=(*job.callbacks, *of_workers))
            except PreparationStoppedError:
                return stopped_while_preparing(Run(config.run_location))
            shipment = pack(*job.import_paths())
            run = Run(config.run_location)
            if needs_no_driver(run):
                return read_status(run)
            driver = held.enter_context(driving(job, on_warning, takes_amendments=True))
            run, stop = driver.run, held.enter_context(StopRequests(driver.run, stop_cause))
            preparation.close()  # Only now, so that `elastic stop` always finds one or the other.
            if is_finished(run):  # The driver that we waited for may have finished it.
                return read_status(run)
            if on_start:
                on_start(run)
        with (
            RunLog(run, driver.lease.generation) as log,
            connect(job.config, " ".join(job.preloads()), log) as ray,
        ):
            stop.claim_signals()
            # Only now: Ray Train takes seconds to import, and the fork server is importing meanwhile.
            from elastic.cluster.driver.assembly import supervise

            def mend_data(job: Job) -> Job:
                mended = prepare_job(job.config, partial(_heed, stop), on_prepare, on_warning)
                return replace(mended, callbacks=job.callbacks)

            supervise(driver, shipment, stop, log, ray, of_ray, mend_data)
    return read_status(run)


def _heed(stop: StopRequests) -> None:
    if stop.cause:
        raise PreparationStoppedError


@contextlib.contextmanager
def _marking_storage_failures() -> Iterator[None]:
    """At the start an outage looks like a wrong location. Only the submitter knows that it once worked."""
    try:
        yield
    except ElasticError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, StorageError):
            cause = cause.__context__
        if cause and in_ray_job():
            error.args = (f"{error}\n{STORAGE_FAILED_EARLY}",)
        raise
