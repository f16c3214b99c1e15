"""One attempt on this machine under plain `torch.distributed`, with no Ray."""

import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist

from elastic.config.load import ConfigSource, load_config
from elastic.errors import ConfigError, ElasticError, TrainingFailedError
from elastic.runs.events import AttemptEnded, RunEnded
from elastic.runs.lease import Lease
from elastic.runs.run import Run
from elastic.runs.writer import Writer
from elastic.training.faults import Fault
from elastic.training.host import Commit, Outcome, Phase
from elastic.training.job import Job, prepare


class WorkerLostError(TrainingFailedError):
    """A worker's process died."""


def train_locally(config: ConfigSource, workers: int = 1, faults: Sequence[Fault] = ()) -> Outcome:
    """Start or resume the run, once. It uses a GPU for each worker if there are that many."""
    job = prepare(load_config(config))
    if not 1 <= workers <= job.config.train.micro_batches:
        raise ConfigError(f"{workers} workers cannot share {job.config.train.micro_batches} micro-batches")
    run = Run(job.config.run_location)
    with Lease.acquire(run) as lease:
        job.register(run)
        attempt = run.begin_attempt(lease.generation, workers, "resume" if run.history().events else "start")
        outcome = _run_workers(job, Writer(lease.generation, attempt), workers, faults)
        run.append(AttemptEnded(attempt=attempt, detail=outcome.detail), lease.generation)
        state: Any = "finished" if outcome.kind == "finished" else "stopped"
        run.append(RunEnded(state=state, step=outcome.step, detail=outcome.detail), lease.generation)
    return outcome


def _run_workers(job: Job, writer: Writer, size: int, faults: Sequence[Fault]) -> Outcome:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["elastic.training.engine.preloaded", __name__])
    processes: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="elastic-rendezvous-") as folder:
        try:
            for rank in range(size):
                results, sender = context.Pipe(duplex=False)
                environment = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
                environment_text = dict(os.environ) | {key: str(value) for key, value in environment.items()}
                host = _LocalHost([fault for fault in faults if fault.rank == rank])
                process = context.Process(
                    target=_work, args=(job, writer, host, environment_text, folder, sender)
                )
                process.start()
                processes[results] = process
                sender.close()
            return _collect(list(processes))
        finally:
            for results, started in processes.items():
                started.kill()
                started.join()
                results.close()


def _collect(pipes: list[Connection]) -> Outcome:
    """A death breaks the others' collectives, so it is looked for before their errors are believed."""
    results: dict[Connection, Any] = {}
    while len(results) < len(pipes):
        waiting = [pipe for pipe in pipes if pipe not in results]
        failure = next((result for result in results.values() if isinstance(result, Exception)), None)
        ready = wait(waiting, timeout=None if failure is None else 0.2)
        if failure is not None and not ready:
            break
        for pipe in (pipe for pipe in waiting if pipe in ready):
            try:
                results[pipe] = pipe.recv()
            except EOFError:
                raise WorkerLostError(f"rank {pipes.index(pipe)} died") from None
    for result in results.values():
        if isinstance(result, Exception):
            raise result
    return results[pipes[0]]


def _work(
    job: Job,
    writer: Writer,
    host: "_LocalHost",
    environment: dict[str, str],
    folder: str,
    results: Connection,
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update({"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), **environment})
    rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    backend = "nccl" if torch.cuda.device_count() >= size else "gloo"
    if backend == "gloo":
        os.environ["DS_ACCELERATOR"] = "cpu"
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    try:
        from elastic.training.loop import train_worker

        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
        results.send(train_worker(job, writer, host))
    except ElasticError as error:
        results.send(error)
    except Exception:
        results.send(TrainingFailedError(f"rank {rank} failed:\n{traceback.format_exc()}"))
    # Leaving now would break a collective that a slower rank is still in.
    threading.Event().wait()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class _LocalHost:
    node_id = "local"

    def __init__(self, faults: Sequence[Fault]) -> None:
        self._faults, self._pause = faults, False

    def offered_checkpoint(self) -> str | None:
        return None

    def wants_pause(self) -> bool:
        return self._pause

    def report(self, commit: Commit) -> None:
        """There is no index to keep beside storage."""

    def reached(self, phase: Phase, step: int) -> None:
        for fault in self._faults:
            if (fault.phase, fault.step) == (phase, step):
                if fault.action == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                self._pause = True
