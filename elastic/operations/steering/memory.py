"""The amendment that a run makes by itself: a smaller micro-batch, when its workers run out of memory."""

from torch import nn

from elastic.errors import InputError
from elastic.operations.steering.proposal import propose
from elastic.operations.steering.settle import record
from elastic.training.driver import Driver
from elastic.training.setup.model import build_model, on_any_machine

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def smaller_micro_batch(global_batch: int, micro_batch: int) -> int:
    """The largest that divides the batch and is at most about half, so that few tries are needed."""
    return next(size for size in range((micro_batch + 1) // 2, 0, -1) if global_batch % size == 0)


def lower_micro_batch(driver: Driver, step: int, cause: str) -> bool:
    """Record it after `step`, unless that would train another run than the one that was asked for."""
    job = driver.job.after(driver.run, step)
    train = job.config.train
    if train.micro_batch == 1 or train.exact or not job.config.cluster.lower_micro_batch:
        return False
    task = on_any_machine(job.task())
    if task.depends_on_micro_batch or any(
        isinstance(one, _BATCH_NORMS) for one in build_model(task).modules()
    ):
        return False
    override = f"train.micro_batch={smaller_micro_batch(train.global_batch, train.micro_batch)}"
    try:
        proposal = propose(driver.run, job.config, step, [override], cause=cause, job=job)
        return record(driver.run, driver.lease.generation, proposal, step).is_new
    except InputError:  # The task refuses that size, or an amendment that is still to come does.
        return False
