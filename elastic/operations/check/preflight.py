"""What a run will do and need, worked out with no cluster. It writes only to the cache of tokens."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from pydantic import BaseModel

from elastic.config.doubts import doubts
from elastic.config.schema import RunConfig
from elastic.data.documents import Sample
from elastic.data.prepare import Progress
from elastic.data.prepared import PreparedSet
from elastic.operations.batches import ShownSample, show_sample
from elastic.operations.check.activations import peak_activation_bytes
from elastic.operations.check.copies import CopyPlan, copy_warnings, plan_copies
from elastic.operations.check.estimates import (
    Disk,
    Memory,
    ModelSize,
    estimate_memory,
    most_checkpoints,
    state_bytes,
)
from elastic.operations.check.saves import save_warnings
from elastic.operations.check.trial import try_a_step
from elastic.reports import units
from elastic.reports.tracking import missing_package
from elastic.runs.run import Run
from elastic.tasks.base import Task
from elastic.training.setup.job import prepare
from elastic.training.setup.model import base_warnings, build_model, model_warnings, on_any_machine
from elastic.training.step.feed import EvalSet, Feed

_SAMPLES_TO_SIZE = 256
_TOKENS_TO_SIZE = 1 << 22


class SetSize(BaseModel):
    name: str
    documents: int
    tokens: int
    samples: int
    epochs: float | None = None
    """How many times the run goes through a training set."""


class DataSize(BaseModel):
    documents: int
    tokens: int
    samples: int
    unusable: dict[str, int]
    """Rows that the task cannot use, by reason."""
    sets: list[SetSize]


class Preflight(BaseModel):
    run: str
    task: str
    task_assumed: bool
    """The config has no `task.type`."""
    exists: bool
    """The run has begun, and this config would go on with it."""
    parameters: int
    trainable_parameters: int
    train: DataSize
    eval: DataSize
    steps: int
    steps_per_epoch: float
    micro_batches: int
    even_workers: list[int]
    """The numbers of workers at which none is ever idle."""
    memory: Memory
    copies: CopyPlan
    disk: Disk
    sample: ShownSample
    warnings: list[str]


def preflight(config: RunConfig, progress: Progress | None = None) -> Preflight:
    """Raises whatever `train` would raise about the config, the model or the data."""
    task_assumed = "type" not in config.task.model_fields_set
    job = prepare(config, progress)
    config, task, run = job.config, on_any_machine(job.task()), Run(config.run_location)
    feed = Feed(job.data, task)
    exists = run.record() is not None
    steps = run.history().total_steps(job.steps) if exists else job.steps
    size = ModelSize.of(build_model(task), task)
    first = feed.plan.step(feed.plan.first_step, [0])[0]
    warnings = [
        *job.data.remarks(),
        *doubts(config, steps, feed.plan.steps_per_epoch),
        *_idle_workers(config),
    ]
    warnings += try_a_step(task, feed.sample(first), size)
    memory = _memory(task, feed, size, warnings)
    copies = plan_copies(config, size, memory)
    warnings += copy_warnings(copies, memory)
    disk = Disk(
        checkpoint_bytes=state_bytes(config, size) + sum(map(len, job.files().values())),
        checkpoints=most_checkpoints(config, steps),
        token_bytes=sum(one.open().size for one in (*job.data.train, *job.data.eval)),
    )
    warnings += save_warnings(config, disk.checkpoint_bytes)
    if problem := missing_package(config.tracking):
        warnings.append(problem)
    warnings += model_warnings(task)
    if not exists:
        warnings += [*base_warnings(task), *_short_of_disk(run, disk)]
    return Preflight(
        run=run.location,
        task=config.task.type,
        task_assumed=task_assumed,
        exists=exists,
        parameters=size.trainable + size.frozen,
        trainable_parameters=size.trainable,
        train=_data_size(job.data.train, feed.plan.sizes, feed.plan.passes_in(steps)),
        eval=_data_size(job.data.eval, [len(EvalSet(one, task)) for one in job.data.eval]),
        steps=steps,
        steps_per_epoch=feed.plan.steps_per_epoch,
        micro_batches=config.train.micro_batches,
        even_workers=[
            n for n in range(1, config.train.micro_batches + 1) if config.train.micro_batches % n == 0
        ],
        memory=memory,
        copies=copies,
        disk=disk,
        sample=show_sample(task, job.data, feed, first, 0),
        warnings=warnings,
    )


def _data_size(
    sets: Sequence[PreparedSet], samples: Sequence[int], epochs: Sequence[float | None] = ()
) -> DataSize:
    return DataSize(
        documents=sum(one.documents for one in sets),
        tokens=sum(one.tokens for one in sets),
        samples=sum(samples),
        unusable=sum((Counter(one.unusable) for one in sets), Counter()),
        sets=[
            SetSize(name=one.name, documents=one.documents, tokens=one.tokens, samples=count, epochs=passes)
            for one, count, passes in zip(sets, samples, epochs or [None] * len(sets), strict=True)
        ],
    )


def _memory(task: Task, feed: Feed, size: ModelSize, warnings: list[str]) -> Memory:
    config = task.config
    device = config.cluster.device
    on_gpu = device == "gpu" or (device == "auto" and torch.cuda.is_available())
    samples, activations = _longest_samples(task, feed), None
    batch = task.collate(samples)
    try:
        with _quiet_logs():
            measured = peak_activation_bytes(task, batch, on_gpu=on_gpu)
        activations = measured * config.train.micro_batch // len(samples)
    except Exception as error:  # Any model's code runs here, on tensors that it was not written for.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        warnings.append(
            f"the memory estimate leaves activations out: a pass with no weights failed ({cause})"
        )
    workers = min(config.cluster.min_workers, config.train.micro_batches)
    return estimate_memory(
        config, size, getattr(task.model_config, "hidden_size", None), workers, activations, on_gpu
    )


def _longest_samples(task: Task, feed: Feed) -> list[Sample]:
    """A micro-batch of the longest, which decide the peak; or part of one, if it is very large."""
    config, batch = task.config, task.config.train.global_batch
    count = max(1, min(_SAMPLES_TO_SIZE, _TOKENS_TO_SIZE // config.data.seq_len))
    refs = (
        feed.plan.step(place // batch + feed.plan.first_step, [place % batch])[0] for place in range(count)
    )
    samples = sorted(map(feed.sample, refs), key=lambda sample: -sum(array.size for array in sample.values()))
    return samples[: config.train.micro_batch]


@contextmanager
def _quiet_logs() -> Iterator[None]:
    """PyTorch logs a traceback for each operation that it cannot run without data."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def _idle_workers(config: RunConfig) -> list[str]:
    count, most = config.train.micro_batches, config.cluster.max_workers
    passes = -(-count // most)
    enough = -(-count // passes)
    if enough == most:
        return []
    return [
        f"cluster.max_workers is {most}, but {units.counted(enough, 'worker')} would be as fast, since a "
        f"step has {count} micro-batch(es); raise train.global_batch, or lower train.micro_batch"
    ]


def _short_of_disk(run: Run, disk: Disk) -> list[str]:
    path = run.folder.parent.local_path
    needed = disk.total - disk.token_bytes
    if path is None or (free := shutil.disk_usage(path).free) >= needed:
        return []
    return [f"checkpoints need up to {units.size(needed)}, but {path} has {units.size(free)} free"]
