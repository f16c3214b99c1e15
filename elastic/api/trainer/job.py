"""From a trainer to a job: its checks, and what travels to the workers."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn
from transformers.trainer_utils import TrainerMemoryTracker

from elastic.api.trainer import arguments
from elastic.api.trainer.accelerator import FixedAccelerator
from elastic.api.trainer.batches import Batches, keeping_generators, require_index
from elastic.api.trainer.config import config_of, devices_of
from elastic.api.trainer.events import Events
from elastic.api.trainer.fingerprints import difference, fingerprint
from elastic.api.trainer.optimizer import Optimization, optimization_of
from elastic.api.trainer.parcel import Parcel
from elastic.api.trainer.task import ScriptFeed, ScriptTask
from elastic.api.trainer.weights import store_weights, weights_of
from elastic.cluster.driver.connection import in_ray_job
from elastic.config.model import SCRIPT
from elastic.config.schema import RunConfig
from elastic.data.prepared import PreparedData, PreparedSet
from elastic.errors import ConfigError, DataError
from elastic.ranks import Ranks
from elastic.runs.course import Course
from elastic.runs.history import History
from elastic.runs.run import Run, RunRecord
from elastic.training.optim.plan import OptimizerPlan
from elastic.training.policy.timeline import Timeline
from elastic.training.setup.assets import MODEL
from elastic.training.setup.job import Job, check_worker_count
from elastic.training.setup.model import apply_training_options, build_model
from elastic.training.step.evaluation import Score
from elastic.training.step.feed import Feed
from elastic.training.step.passes import MicroBatchRunner

_NEW_RUN = "or choose another output_dir to start a new run"


class _StaysHere:
    """The script's own model. A copy that is sent elsewhere arrives empty."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.model = model

    def __reduce__(self) -> tuple[type["_StaysHere"], tuple[()]]:
        return _StaysHere, ()


@dataclass(frozen=True)
class ScriptJob(Job):
    parcel: Parcel = field(kw_only=True)
    rates: np.ndarray | None = field(kw_only=True, compare=False)
    here: _StaysHere = field(kw_only=True)

    def task(self) -> ScriptTask:
        model = self.here.model
        is_new = model is not None and Run(self.config.run_location).record() is None
        return ScriptTask(
            self.config, self.parcel, weights_of(model) if model is not None and is_new else None
        )

    def feed(self, task: Any) -> Feed:
        return ScriptFeed(task, int(self.steps_per_epoch))

    def evaluation(
        self, task: Any, runner: MicroBatchRunner, ranks: Ranks
    ) -> Callable[[Callable[[], None]], Score | None]:
        """This is where a worker's parts first meet the job, so the trainer is opened here."""
        task.bind(runner.model, ranks, runner.device)
        (events,) = (one for one in self.callbacks if isinstance(one, Events))
        events.attach(task, runner, ranks)
        return events.evaluate

    def scores_start(self, history: History, step: int) -> bool:
        """That is for the script to ask, with `eval_on_start`."""
        return False

    def timeline(self, history: History) -> Timeline:
        timeline = super().timeline(history)
        if (rates := self.rates) is not None:
            timeline.rate = lambda step: float(rates[min(step, len(rates)) - 1])
        return timeline

    def preloads(self) -> list[str]:
        return [*super().preloads(), f"{__package__}.front"]

    def import_paths(self) -> list[str]:
        return [f"{module}:" for module in self.parcel.modules]

    def register(self, run: Run) -> None:
        if run.record() is None and self.here.model is not None:
            store_weights(run.folder, self.here.model)
        super().register(run)


def prepare_script(trainer: Any, warn: Callable[[str], None]) -> ScriptJob:
    """Check all that can be checked in the script's own process. It writes nothing."""
    args, model, settings = trainer.args, trainer.model, trainer.elastic_settings
    arguments.check_overrides(trainer)
    arguments.check_model(model)
    for warning in arguments.check_arguments(args):
        warn(warning)
    run = run_of(trainer)
    run.check_writable()
    record = run.record()
    if record and record.config["task"]["type"] != SCRIPT:
        raise ConfigError(
            f"{run.location} is a run of `elastic train`, and not of a script; give another name"
        )
    devices = devices_of(args, settings, record)
    accelerator = FixedAccelerator(devices)
    with keeping_generators():
        batches, evaluated = _batches(trainer, accelerator)
        first = batches.load(0, 0).get("input_ids")
    width = record.config["data"]["seq_len"] if record else getattr(first, "shape", [1])[-1]
    steps_per_epoch = -(-len(batches) // (args.gradient_accumulation_steps * devices))
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch)
    if steps < 1:
        raise ConfigError("num_train_epochs is 0 and max_steps is not set, so there is nothing to train")
    optimization = optimization_of(trainer, steps)
    config = config_of(trainer, optimization, devices, steps, steps_per_epoch, width)
    if record:
        config, steps = _accepted(config, run, record), record.steps
    check_worker_count(config)
    with keeping_generators():  # Only now, since another seed or batch size also changes the first batch.
        data = _fingerprinted(batches, evaluated, run, record, warn)
    description = {"model_type": getattr(getattr(model, "config", None), "model_type", "")}
    counted = model.num_parameters(exclude_embeddings=True) if hasattr(model, "num_parameters") else 0
    job = ScriptJob(
        config,
        steps,
        steps_per_epoch,
        data,
        {f"{MODEL}config.json": json.dumps(description).encode()},
        callbacks=(Events(flos_per_token=6 * counted),),
        parcel=_parcel(trainer, batches, accelerator, optimization),
        rates=optimization.rates,
        here=_StaysHere(model),
    )
    with keeping_generators():
        task = job.task()
        empty = build_model(task)
        apply_training_options(empty, task)
        OptimizerPlan(task, empty).check()
    return job


def run_of(trainer: Any) -> Run:
    place = arguments.location(trainer.args, trainer.elastic_settings)
    if in_ray_job() and "://" not in place["storage"] and not os.path.isabs(place["storage"]):
        raise ConfigError(
            f"the run would be kept in {place['storage']}, but a Ray job's folder is temporary; make "
            "output_dir an absolute path that all nodes share, or give one, or a bucket, as "
            'elastic={"storage": ...}'
        )
    return Run(RunConfig.model_construct(name=place["name"], storage=place["storage"]).run_location)


def _batches(trainer: Any, accelerator: FixedAccelerator) -> tuple[Batches, dict[str, Batches]]:
    """The training set's, and by name those of the sets that are evaluated on the way."""
    args, evaluated = trainer.args, trainer.eval_dataset
    if trainer.train_dataset is not None:
        require_index(trainer.train_dataset, "train_dataset")
    sets = (
        {}
        if args.eval_strategy == "no"
        else evaluated
        if isinstance(evaluated, dict)
        else {"eval": evaluated}
    )
    with _swapped(trainer, accelerator=accelerator), _swapped(args, dataloader_persistent_workers=False):
        seed = args.seed if args.data_seed is None else args.data_seed
        batches = Batches(trainer.get_train_dataloader(), seed, "train_dataset", trains=True)
        labels = {
            name: "eval_dataset" if one is evaluated else f"eval_dataset[{name!r}]"
            for name, one in sets.items()
        }
        loaded = {
            name: Batches(trainer.get_eval_dataloader(sets[name]), args.seed, labels[name]) for name in sets
        }
    for one in (batches, *loaded.values()):
        if not len(one):
            raise DataError(f"{one.name} has too few rows for one batch, and dataloader_drop_last drops them")
    return batches, loaded


def _fingerprinted(
    train: Batches,
    evaluated: Mapping[str, Batches],
    run: Run,
    record: RunRecord | None,
    warn: Callable[[str], None],
) -> PreparedData:
    def prepared(role: str, name: str, batches: Batches) -> PreparedSet:
        earlier = record.data.get(f"{role}/{name}") if record else None
        now = fingerprint(batches, earlier, warn)
        if record and now != earlier:
            raise ConfigError(
                f"{batches.name} has changed since the run at {run.location} began: "
                f"{difference(earlier, now) if earlier else 'it was not evaluated then'}. Put it back, and "
                f"give a seed to any shuffle or split that makes it; {_NEW_RUN}"
            )
        unstored: dict[str, Any] = dict.fromkeys(("location", "key", "part", "sources"), "")
        return PreparedSet(name=name, fingerprint=now, documents=len(batches.dataset), tokens=0, **unstored)

    return PreparedData(
        train=[prepared("train", "train", train)],
        eval=[prepared("eval", str(name), one) for name, one in evaluated.items()],
    )


def _parcel(
    trainer: Any, batches: Batches, accelerator: FixedAccelerator, optimization: Optimization
) -> Parcel:
    args, view = trainer.args, optimization.view
    swaps = {id(trainer.accelerator): accelerator, id(args.distributed_state): accelerator}
    swaps.pop(id(None), None)
    # A callback may change what the loss is, and at a restore it has not yet done so.
    objects = {"trainer": trainer, "batches": batches, "probes": not arguments.own_callbacks(trainer)}
    shown = {"optimizer": view, "lr_scheduler": view}
    with (
        _swapped(
            trainer,
            model_init=None,
            _memory_tracker=TrainerMemoryTracker(True),
            _eval_dataloaders={},
            **shown,
        ),
        _swapped(
            trainer.callback_handler,
            model=trainer.model,
            train_dataloader=None,
            eval_dataloader=None,
            **shown,
        ),
        _swapped(args, distributed_state=accelerator, hf_deepspeed_config=None, deepspeed_plugin=None),
    ):
        return Parcel.of(trainer.model, objects, swaps, optimization.kind)


def _accepted(config: RunConfig, run: Run, record: RunRecord) -> RunConfig:
    """The config that the run began with. The script may have the values of an amendment instead."""
    try:
        return Course.of(record, run.history()).accept(record, config, 0)
    except ConfigError as error:
        text = str(error).replace("this config", "this script").replace("another name", "another output_dir")
        advice = "" if "another output_dir" in text else f"\n{_NEW_RUN}"
        raise ConfigError(text + advice) from None


@contextmanager
def _swapped(holder: object, **values: Any) -> Iterator[None]:
    own = vars(holder)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del own[name]
        own.update(before)
