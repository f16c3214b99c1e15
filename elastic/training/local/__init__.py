"""One attempt on this machine under plain `torch.distributed`, with no Ray."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from elastic.config.load import ConfigSource, load_config
from elastic.errors import ConfigError
from elastic.models.repository import fetch_base
from elastic.training.callbacks import Callback
from elastic.training.driver import driving
from elastic.training.faults import Fault
from elastic.training.host import Outcome
from elastic.training.local.host import LocalHost, run_worker
from elastic.training.local.processes import WorkerLostError, run_on_ranks
from elastic.training.setup.job import Job, prepare

__all__ = ["LocalHost", "WorkerLostError", "train_locally"]


def train_locally(
    config: ConfigSource,
    workers: int = 1,
    faults: Sequence[Fault] = (),
    host: LocalHost | None = None,
    *,
    callbacks: Sequence[Callback] = (),
) -> Outcome:
    """Start or resume the run, once. It uses a GPU for each worker if there are that many."""
    host = host or LocalHost(faults)
    return attempt_locally(replace(prepare(load_config(config)), callbacks=tuple(callbacks)), workers, host)


def attempt_locally(job: Job, workers: int, host: LocalHost) -> Outcome:
    """One attempt, and another for each amendment that it comes to."""
    _check_size(job, workers)
    with driving(job) as driver:
        fetch_base(job.config)
        reason, step = driver.first_reason(), driver.keeper.durable_step()
        while True:
            driver = driver.after(step)
            _check_size(driver.job, workers)
            writer = driver.begin_attempt(workers, reason)
            outcome = run_on_ranks(partial(run_worker, driver.job, writer, host), workers)[0]
            driver.end_attempt(writer, outcome.detail)
            if outcome.kind != "amended":
                break
            reason, step = "amend", outcome.step
        step = driver.keeper.durable_step() if outcome.kind == "handed_over" else outcome.step
        driver.end_run("finished" if outcome.kind == "finished" else "stopped", step, outcome.detail)
    return outcome


def _check_size(job: Job, workers: int) -> None:
    if not 1 <= workers <= job.config.train.micro_batches:
        raise ConfigError(f"{workers} workers cannot share {job.config.train.micro_batches} micro-batches")
