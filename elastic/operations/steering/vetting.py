"""The slow part of a proposal: what `train` would check, and the tokens of each stage."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from elastic.config.changes import is_among
from elastic.config.schema import RunConfig
from elastic.data.order.position import Position
from elastic.data.prepare import Progress, prepare_data
from elastic.data.prepared import PreparedData
from elastic.operations.steering.proposal import ORDER
from elastic.runs.course import Course
from elastic.runs.run import Run
from elastic.tasks.base import Task
from elastic.training.setup.job import Job, check_worker_count, checked_plan
from elastic.training.setup.model_check import check_model
from elastic.training.step.evaluation import check_metric


def vet(
    run: Run,
    job: Job | None,
    course: Course,
    stage: int,
    configs: Sequence[RunConfig],
    keys: Collection[str],
    progress: Progress | None,
) -> tuple[list[PreparedData], bool]:
    """`configs` are the present one, the amended one and those of the stages to come.

    Returns the tokens of each, or none if `keys` leave the samples and their order alone; and whether the
    task's loss spans a whole step.
    """
    job = (job or Job.from_run(run)).at(course, stage)
    reorders, rereads = (any(is_among(key, names) for key in keys) for names in (ORDER, ["data"]))
    task = replace(job, config=configs[0]).task()
    found = [_counted(job.data, task)] if reorders else []
    for number, config in enumerate(configs[1:]):
        check_worker_count(config)
        task = replace(job, config=config).task()
        vocabulary, data = check_model(task, load_pretrained=False), job.at(course, stage + number).data
        if rereads:
            data = _tokens(task, vocabulary, configs[number], found[-1], progress)
        if reorders:
            found.append(_counted(data, task))
        else:
            check_metric(task, [one.name for one in data.eval])
    return found, task.defines("whole_step")


def _tokens(
    task: Task, vocabulary: int | None, before: RunConfig, earlier: PreparedData, progress: Progress | None
) -> PreparedData:
    """Documents that have been held out stay out of training, whatever is scored from now on."""
    return prepare_data(
        task.config,
        task.tokenizer,
        task.encoder(),
        vocabulary,
        progress,
        earlier=earlier,
        is_same_section=_reads_alike(before, task.config, earlier),
        keep_split=earlier.split_names,
    )


def _reads_alike(before: RunConfig, after: RunConfig, earlier: PreparedData) -> bool:
    """Whether the stored tokens of the sets that stay can stand in for files which this machine lacks."""
    old, new = (
        {
            (role, one.name): one.model_dump(exclude={"weight"})
            for role, sets in (("train", config.data.train_sets), ("eval", config.data.eval_sets))
            for one in sets
        }
        for config in (before, after)
    )
    needs_split = not after.data.eval and len(earlier.split_names) < len(earlier.train)
    same_sets = all(old[name] == new[name] for name in old.keys() & new.keys())
    return same_sets and before.data.seq_len == after.data.seq_len and not needs_split


def _counted(data: PreparedData, task: Task) -> PreparedData:
    """With the number of samples in each set, at the beginning of them all."""
    sizes = checked_plan(data.model_copy(update={"position": None}), task).sizes
    return data.model_copy(update={"position": Position(sizes=sizes)})
