"""One attempt on this machine under plain `torch.distributed`, with no Ray."""

import os
import signal
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.distributed as dist

from elastic.config.load import ConfigSource, load_config
from elastic.errors import ConfigError
from elastic.runs.events import AttemptEnded, RunEnded
from elastic.runs.lease import Lease
from elastic.runs.run import Run
from elastic.runs.writer import Writer
from elastic.training.faults import Fault
from elastic.training.host import Commit, Host, Outcome, Phase
from elastic.training.job import Job, prepare
from elastic.training.processes import WorkerLostError, run_on_ranks

__all__ = ["LocalHost", "WorkerLostError", "train_locally"]


def train_locally(
    config: ConfigSource, workers: int = 1, faults: Sequence[Fault] = (), host: Host | None = None
) -> Outcome:
    """Start or resume the run, once. It uses a GPU for each worker if there are that many."""
    job = prepare(load_config(config))
    if not 1 <= workers <= job.config.train.micro_batches:
        raise ConfigError(f"{workers} workers cannot share {job.config.train.micro_batches} micro-batches")
    run = Run(job.config.run_location)
    with Lease.acquire(run) as lease:
        job.register(run)
        attempt = run.begin_attempt(lease.generation, workers, "resume" if run.history().events else "start")
        work = partial(_train, job, Writer(lease.generation, attempt), host or LocalHost(faults))
        outcome = run_on_ranks(work, workers)[0]
        run.append(AttemptEnded(attempt=attempt, detail=outcome.detail), lease.generation)
        state: Any = "finished" if outcome.kind == "finished" else "stopped"
        run.append(RunEnded(state=state, step=outcome.step, detail=outcome.detail), lease.generation)
    return outcome


def _train(job: Job, writer: Writer, host: Host) -> Outcome:
    # Here, so that only workers import DeepSpeed, and only once they know their device.
    if dist.get_backend() == "gloo":
        os.environ["DS_ACCELERATOR"] = "cpu"
    from elastic.training.loop import train_worker

    return train_worker(job, writer, host)


class LocalHost:
    node_id = "local"

    def __init__(self, faults: Sequence[Fault] = ()) -> None:
        self._faults, self._pause = faults, False

    def offered_checkpoint(self) -> str | None:
        return None

    def wants_pause(self) -> bool:
        return self._pause

    def report(self, commit: Commit) -> None:
        """There is no index to keep beside storage."""

    def reached(self, phase: Phase, step: int) -> None:
        for fault in self._faults:
            if (fault.phase, fault.step) == (phase, step) and fault.rank == dist.get_rank():
                if fault.action == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                self._pause = True
