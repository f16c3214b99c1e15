"""The samples of a step, as people read them, with where each came from."""

from pydantic import BaseModel

from elastic.data.plan import SampleRef
from elastic.data.prepared import PreparedData
from elastic.errors import InputError
from elastic.runs.run import Run
from elastic.tasks.base import Task
from elastic.training.setup.job import Job
from elastic.training.step.feed import Feed


class SourceRow(BaseModel):
    file: str
    row: int
    """The line that the row starts on; in Parquet and Arrow, its number. From 1."""


class ShownSample(BaseModel):
    micro_batch: int
    data_set: str
    epoch: int
    index: int
    sources: list[SourceRow]
    text: dict[str, str]
    """The sample as the task describes it, masked as it is in this step."""
    values: dict[str, object]
    """The sample's arrays, such as `input_ids`."""


class ShownBatch(BaseModel):
    step: int
    skipped: bool
    """The run has decided to make no update from this batch."""
    samples: list[ShownSample]


def read_batch(run: Run, step: int) -> ShownBatch:
    """Any step of the run, whether or not it has been reached."""
    history = run.history()
    last = history.total_steps(run.require_record().steps)
    if not 1 <= step <= last:
        raise InputError(f"{run.location} has steps 1 to {last}, so there is no step {step}")
    job = Job.from_run(run).after(run, step - 1)
    task = job.task()
    feed = Feed(job.data, task)
    samples = [
        show_sample(task, job.data, feed, ref, place) for place, ref in enumerate(feed.plan.step(step))
    ]
    return ShownBatch(step=step, skipped=step in history.skipped_steps, samples=samples)


def show_sample(task: Task, data: PreparedData, feed: Feed, ref: SampleRef, place: int) -> ShownSample:
    sample, store = feed.sample(ref), feed.stores[ref.source]
    rows = map(store.source, feed.views[ref.source].documents(ref.index))
    return ShownSample(
        micro_batch=place // task.config.train.micro_batch,
        data_set=data.train[ref.source].name,
        epoch=ref.epoch,
        index=ref.index,
        sources=[SourceRow(file=file, row=row) for file, row in rows],
        text=task.describe(sample),
        values={name: array.tolist() for name, array in sample.items()},
    )
