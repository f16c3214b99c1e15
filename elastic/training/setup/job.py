"""Everything that a worker needs, checked before any cluster starts."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from elastic.checkpoint.catalog import Catalog, Checkpoint
from elastic.config.changes import amend_command
from elastic.config.model import TaskConfig
from elastic.config.schema import RunConfig
from elastic.config.validation import validate_section
from elastic.data.order.remix import plan_of
from elastic.data.plan import Plan
from elastic.data.prepare import Progress, Workers, prepare_data
from elastic.data.prepared import PreparedData
from elastic.errors import ConfigError, DamagedCheckpointError, DamagedRunError, DamagedTokensError, DataError
from elastic.models.adapters import settle_lora
from elastic.ranks import Ranks
from elastic.runs.course import Course
from elastic.runs.formats import Stored, parse
from elastic.runs.journal import History
from elastic.runs.run import Run, RunRecord
from elastic.runs.writer import Writer
from elastic.tasks.adapted import with_lora
from elastic.tasks.base import Task
from elastic.tasks.registry import task_class
from elastic.tasks.requirements import position_limit
from elastic.training.callbacks import Callback
from elastic.training.optim.schedules import Schedule
from elastic.training.policy.timeline import Timeline
from elastic.training.setup.assets import (
    MODEL,
    fresh_assets,
    from_assets,
    stored_assets,
)
from elastic.training.setup.model_check import check_model
from elastic.training.step.evaluation import Evaluator, Score, check_metric
from elastic.training.step.feed import EvalSet, Feed
from elastic.training.step.passes import MicroBatchRunner

__all__ = ["MODEL", "Job", "Writer", "prepare"]

_DESCRIPTION = "job.json"


class _Description(Stored):
    config: dict[str, Any]
    steps: int
    steps_per_epoch: float
    data: PreparedData


@dataclass(frozen=True)
class Job:
    config: RunConfig
    steps: int
    """The length that the run began with."""
    steps_per_epoch: float
    data: PreparedData
    assets: dict[str, bytes]
    """The tokenizer's files and the model's config."""
    callbacks: tuple[Callback, ...] = field(default=(), kw_only=True)
    """They travel to the workers by value, and are never stored."""
    course: Course = field(default=Course(), kw_only=True)
    stage: int = field(default=0, kw_only=True)
    """How many of the course's amendments are in force in `config` and `data`."""

    @classmethod
    def from_checkpoint(cls, run: Run, checkpoint: Checkpoint) -> "Job":
        """The job that wrote the checkpoint, wherever its storage folder has since been moved."""
        assets = checkpoint.assets()
        stored = parse(_Description, assets.pop(_DESCRIPTION), checkpoint.folder)
        storage = run.folder.parent.location
        config = validate_section(RunConfig, stored.config | {"storage": storage})
        # The same tokens may have been made again since, under another key.
        data = _freshest(stored.data, (_run_description(run) or stored).data)
        return cls(config, stored.steps, stored.steps_per_epoch, data.at(storage), assets)

    @classmethod
    def from_run(cls, run: Run) -> "Job":
        """That of the run's next step."""
        if latest := Catalog(run).latest():
            return cls.from_checkpoint(run, latest).after(run, latest.step)
        place = {"storage": run.folder.parent.location, "name": run.folder.name}
        return prepare(validate_section(RunConfig, run.require_record().config | place))

    def after(self, run: Run, step: int) -> "Job":
        """The job of the step after this one, under the run's amendments as they now stand."""
        course = Course.of(run.require_record(), run.history())
        return self.at(course, course.stage_after(step))

    def at(self, course: Course, stage: int) -> "Job":
        if (course.revision, stage) == (self.course.revision, self.stage):
            return replace(self, course=course)
        config, data, per_epoch = course.config(self.config, stage), self.data, self.steps_per_epoch
        if (recorded := _recorded_data(course, stage, config)) and recorded.position:
            data = _freshest(recorded, data)
            per_epoch = plan_of(config, data, recorded.position.sizes).steps_per_epoch
        return replace(self, config=config, steps_per_epoch=per_epoch, data=data, course=course, stage=stage)

    def task(self) -> Task:
        return _task(self.config, *from_assets(self.config, self.assets))

    def feed(self, task: Task) -> Feed:
        return Feed(self.data, task)

    def evaluation(
        self, task: Task, runner: MicroBatchRunner, ranks: Ranks
    ) -> Callable[[Callable[[], None]], Score | None]:
        return partial(
            Evaluator(task, runner, ranks).evaluate, [EvalSet(one, task) for one in self.data.eval]
        )

    def scores_start(self, history: History, step: int) -> bool:
        """Whether the weights at `step` are a pretrained model's or an import's. A fork's have a score."""
        if origin := history.origin:
            return origin.how == "import" and step == origin.step
        return step == 0 and bool(self.config.model.name)

    def timeline(self, history: History) -> Timeline:
        return Timeline(self.config, self.steps, history, self.stage)

    def preloads(self) -> list[str]:
        """The model's type, and any modules, that a node should import before it forks a worker."""
        return [str(json.loads(self.assets.get(f"{MODEL}config.json", "{}")).get("model_type", ""))]

    def import_paths(self) -> list[str]:
        """Names what a worker must be able to import, each as `package.module:Name`."""
        callbacks = [f"{type(one).__module__}:{type(one).__name__}" for one in self.callbacks]
        return [self.config.task.type, self.config.optimizer.type, *callbacks]

    def files(self) -> dict[str, bytes]:
        """What each checkpoint carries, so that it can be exported with nothing else."""
        return self.assets | {_DESCRIPTION: self._description()}

    def check_continues(self, run: Run, record: RunRecord) -> None:
        Course.of(record, run.history()).accept(record, self.config, 0)
        _check_data(self.config, record, self.data, _recorded_data(self.course, self.stage, self.config))

    def register(self, run: Run) -> None:
        """Create the run, or check that this job continues it. The caller holds the lease."""
        if record := run.record():
            self.check_continues(run, record)
        # From here on, even with no checkpoint, the run can find its tokens without the data files.
        run.folder.write(_DESCRIPTION, self._description())
        if not record:
            config, data = self.config.model_dump(mode="json"), self.data.fingerprints
            run.create(
                RunRecord(config=config, steps=self.steps, steps_per_epoch=self.steps_per_epoch, data=data)
            )

    def _description(self) -> bytes:
        config = self.config.model_dump(mode="json")
        return _Description(
            config=config, steps=self.steps, steps_per_epoch=self.steps_per_epoch, data=self.data
        ).to_bytes()


def prepare(config: RunConfig, progress: Progress | None = None, workers: Workers | None = None) -> Job:
    """Check the config, the model and the data, and tokenise. It writes only to the cache of tokens.

    Much data is tokenised by `workers`, which by default are this machine's cores.
    """
    recipe = task_class(config.task.type)
    options = validate_section(recipe.Options, config.task.options, "task")
    config = config.model_copy(
        update={"task": TaskConfig(type=config.task.type, **options.model_dump(mode="json"))}
    )
    run = Run(config.run_location)
    run.check_writable()
    record = run.record()
    model = settle_lora(config.model, record.config["model"] if record else None)
    config = config.model_copy(update={"model": model})
    course, stage = Course(), 0
    if record:
        course = Course.of(record, run.history())
        latest = Catalog(run).latest() if course.amendments else None
        stage = course.stage_after(latest.step if latest else 0)
        config = course.accept(record, _fit_default_seq_len(config, record.config["data"]["seq_len"]), stage)
    check_worker_count(config)
    stored = stored_assets(run, config) if record else None
    assets = stored or fresh_assets(config, recipe)
    tokenizer, model_config = from_assets(config, assets)
    config = _fit_default_seq_len(config, position_limit(model_config))
    task = _task(config, tokenizer, model_config)
    vocabulary = check_model(task, load_pretrained=stored is None)
    recorded = _recorded_data(course, stage, config)
    earlier, is_same_section = _earlier_data(run, config, course, stage) if record else (None, True)

    def data_and_plan() -> tuple[PreparedData, Plan]:
        data = prepare_data(
            config,
            task.tokenizer,
            task.encoder(),
            vocabulary,
            progress,
            workers=workers,
            earlier=earlier,
            is_same_section=is_same_section,
            earlier_encoders=lambda: (
                task.earlier_encoders(date.fromtimestamp(record.created)) if record else []
            ),
            keep_split=earlier.split_names if earlier else (),
        )
        if record:
            _check_data(config, record, data, recorded)
        data.position = recorded.position if recorded else None
        return data, checked_plan(data, task)

    try:
        data, plan = data_and_plan()
    except DamagedTokensError:
        # Damage in a large set shows only when it is read. Now that it is known, it is mended if it can be.
        data, plan = data_and_plan()
    steps = record.steps if record else config.train.steps or plan.steps_for(config.train.epochs or 0)
    Schedule(config, steps, course.amendments)
    return Job(config, steps, plan.steps_per_epoch, data, assets, course=course, stage=stage)


def checked_plan(data: PreparedData, task: Task) -> Plan:
    """It also has the task build and store its tables, so that no worker need."""
    check_metric(task, [one.name for one in data.eval])
    plan = Feed(data, task).plan
    for one in data.eval:
        if not len(EvalSet(one, task)):
            raise DataError(
                f"eval set {one.name} is too small: its {one.tokens:,} tokens make no sample at data.seq_len "
                f"{task.config.data.seq_len}; give more in data.eval, or raise data.eval_fraction"
            )
    return plan


def check_worker_count(config: RunConfig) -> None:
    least, micro_batches = config.cluster.min_workers, config.train.micro_batches
    if least > micro_batches:
        raise ConfigError(
            f"cluster.min_workers is {least}, but a step has only {micro_batches} micro-batches to share "
            "out; lower it, or raise train.global_batch / train.micro_batch"
        )


def _task(
    config: RunConfig, tokenizer: PreTrainedTokenizerBase, model_config: PreTrainedConfig | None
) -> Task:
    recipe = task_class(config.task.type).for_model(model_config)
    recipe = with_lora(recipe) if config.model.lora else recipe
    return recipe(
        config, validate_section(recipe.Options, config.task.options, "task"), tokenizer, model_config
    )


def _earlier_data(
    run: Run, config: RunConfig, course: Course, stage: int
) -> tuple[PreparedData | None, bool]:
    """The stage's tokens, and whether this `data` section is the one that they were made from."""
    last, recorded = _last_description(run), _recorded_data(course, stage, config)
    if last is None:
        return recorded, True
    before, data = validate_section(RunConfig, last.config), last.data.at(config.storage)
    sections = [one.data.model_dump() for one in (before, course.config(before, stage))]
    return _freshest(recorded or data, data), config.data.model_dump() in sections


def _recorded_data(course: Course, stage: int, config: RunConfig) -> PreparedData | None:
    recorded = course.data(stage)
    return PreparedData.model_validate(recorded).at(config.storage) if recorded else None


def _freshest(data: PreparedData, newer: PreparedData) -> PreparedData:
    """`data`, from the stores of `newer` if they hold the same tokens."""
    is_same = [*data.fingerprints.items()] == [*newer.fingerprints.items()]
    return newer.model_copy(update={"position": data.position}) if is_same else data


def _run_description(run: Run) -> _Description | None:
    with suppress(FileNotFoundError, DamagedRunError):
        return parse(_Description, run.folder.read(_DESCRIPTION), run.folder / _DESCRIPTION)
    return None


def _last_description(run: Run) -> _Description | None:
    """Every checkpoint has one too, and in a run from an earlier release they are the only ones."""
    if description := _run_description(run):
        return description
    for checkpoint in reversed(Catalog(run).survey().lineage):
        with suppress(DamagedCheckpointError):
            return parse(_Description, checkpoint.assets()[_DESCRIPTION], checkpoint.folder)
    return None


def _fit_default_seq_len(config: RunConfig, limit: int | None) -> RunConfig:
    data = config.data
    if "seq_len" in data.model_fields_set or not limit or not 0 < limit < data.seq_len:
        return config
    return config.model_copy(update={"data": data.model_copy(update={"seq_len": limit})})


def _check_data(
    config: RunConfig, record: RunRecord, data: PreparedData, recorded: PreparedData | None
) -> None:
    expected = recorded.fingerprints if recorded else record.data
    for key, fingerprint in data.fingerprints.items():
        if expected.get(key) != fingerprint:
            role, _, name = key.partition("/")
            command = amend_command(config, [f"data.{role if config.data.eval else 'train'}"])
            raise ConfigError(
                f"data.{role}{'' if name == role else f' (set {name})'} has changed since "
                f"{config.run_location} began: its tokens' fingerprint was {expected.get(key)}, and is now "
                f"{fingerprint}. Put the earlier files back, or go on with these from the next step with\n"
                f"  {command}"
            )
