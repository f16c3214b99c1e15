"""A run's folder written through the real lease, journal and recorder, with made-up rows and no model."""

from contextlib import contextmanager

from elastic.runs.events import Restored, Worker
from elastic.runs.lease import Lease
from elastic.runs.recorder import Recorder
from elastic.runs.run import Run, RunRecord


@contextmanager
def held_run(config):
    """The run and the generation of its lease."""
    run = Run(config.run_location)
    with Lease.acquire(run) as lease:
        if run.record() is None:
            stored = config.model_dump(mode="json")
            run.create(RunRecord(config=stored, steps=config.train.steps, steps_per_epoch=10, data={}))
        yield run, lease.generation


@contextmanager
def attempt(run, generation, start_step, reason="worker_lost", detail="", workers=2):
    """The recorder of a new attempt that goes on from `start_step`."""
    number = run.begin_attempt(generation, workers, reason if run.history().events else "start", detail)
    ranks = [Worker(rank=rank, pid=4000 + rank, node_id=f"node-{rank}") for rank in range(workers)]
    run.append(Restored(attempt=number, step=start_step, checkpoint=None, workers=ranks), generation)
    with Recorder(run, number, start_step, run.record().steps) as recorder:
        yield recorder


def record_steps(recorder, steps, loss=2.0, **fields):
    for step in steps:
        row = {"step": step, "loss": loss, "lr": 0.25, "workers": 2, "time": 1.8e9 + step}
        recorder.step(row | {"tokens": 64, "seconds": 0.5} | fields)
    recorder.flush()
