"""Measuring a checkpoint's eval loss, again or on other files, in one process."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from elastic.checkpoint.catalog import Catalog, Checkpoint
from elastic.config.load import load_config
from elastic.data.prepare import prepare_eval_sets
from elastic.errors import DataError, InputError
from elastic.models.mapped import map_weights
from elastic.runs.formats import finite
from elastic.runs.run import Run
from elastic.tasks.base import Task
from elastic.training.setup.job import Job
from elastic.training.setup.model import (
    DTYPES,
    build_model,
    checkpoint_weights,
    initial_model,
    on_any_machine,
)
from elastic.training.setup.model_check import check_model
from elastic.training.step.evaluation import Evaluator, Score
from elastic.training.step.feed import EvalSet
from elastic.training.step.passes import MicroBatchRunner

_log = logging.getLogger(__name__)


def rescore(run: Run, checkpoint: str | int = "best") -> dict[str, Any]:
    chosen = Catalog(run).select(checkpoint)
    return _score_checkpoint(Job.from_checkpoint(run, chosen), chosen)


def score_files(
    run: Run,
    data: Sequence[str],
    checkpoint: str | int = "best",
    overrides: Sequence[str] = (),
    warn: Callable[[str], None] = _log.warning,
) -> dict[str, Any]:
    """As `rescore`, with each of `data` as an eval set. Nothing is written to the run's storage."""
    for override in overrides:
        if not override.startswith(("data.", "eval.")) or override.startswith(("data.train", "data.eval=")):
            raise InputError(
                f"{override} does not say how the files are read or scored; eval takes keys such as "
                "data.text_field, data.seq_len and eval.max_samples"
            )
    chosen = Catalog(run).select(checkpoint)
    paths = {f"data-{number}": path for number, path in enumerate(dict.fromkeys(data), 1)}
    with tempfile.TemporaryDirectory(prefix="elastic-eval-") as storage:
        job = _with_eval_files(Job.from_checkpoint(run, chosen), paths, storage, overrides, warn)
        scores = _score_checkpoint(job, chosen)

    def by_path(name: str) -> str:
        one, slash, metric = name.partition("/")
        return paths.get(one, one) + slash + metric

    named = {key: {by_path(k): v for k, v in scores[key].items()} for key in ("eval_losses", "eval_metrics")}
    return scores | named | {"recorded_eval_loss": None}


def _with_eval_files(
    job: Job, paths: dict[str, str], storage: str, overrides: Sequence[str], warn: Callable[[str], None]
) -> Job:
    given = job.config.as_given()
    given["data"]["eval"] = [{"name": name, "files": [path]} for name, path in paths.items()]
    given.setdefault("eval", {}).pop("metric", None)  # It may name one of the run's own sets.
    job = replace(job, config=load_config(given | {"storage": storage}, overrides))
    task = job.task()
    sets = prepare_eval_sets(job.config, task.tokenizer, task.encoder(), check_model(task, False))
    for prepared, path in zip(sets, paths.values(), strict=True):
        for remark in prepared.remarks("eval"):
            warn(remark)
        if not (size := len(samples := EvalSet(prepared, task))):
            raise DataError(f"{path} is too small: its {prepared.tokens:,} tokens make no sample")
        if samples.left_out:
            warn(
                f"{size:,} of the {size + samples.left_out:,} samples of {path} are scored, evenly spread; "
                "eval.max_samples=null scores all"
            )
    return replace(job, data=job.data.model_copy(update={"eval": sets}))


def _score_checkpoint(job: Job, chosen: Checkpoint) -> dict[str, Any]:
    task = on_any_machine(job.task())
    model, dtype = build_model(task), DTYPES[job.config.train.precision]
    # Every micro-batch reads every weight, so they are brought from storage once, to a file on this machine.
    weights = {name: weight.to(dtype) for name, weight in checkpoint_weights(task, model, chosen).items()}
    map_weights(model, weights, Path(tempfile.gettempdir()))
    score = score_model(job, task, model)
    return {
        "step": chosen.step,
        "eval_loss": finite(score.loss),
        "recorded_eval_loss": chosen.eval_loss,
        "eval_losses": finite(score.by_set),
        "eval_metrics": finite(score.metrics),
    }


def score_initial_weights(job: Job) -> Score:
    """The eval loss before the first step."""
    task = on_any_machine(job.task())
    return score_model(job, task, initial_model(task))


def score_model(job: Job, task: Task, model: nn.Module) -> Score:
    """The run's eval loss of a whole model, whose parameters are first cast to the run's precision."""
    sets = [EvalSet(one, task) for one in job.data.eval]
    if unscored := [one.reference for one in sets if one.reference.missing()]:
        start = MicroBatchRunner.alone(task, _in_precision(task, initial_model(task)))
        for reference in unscored:
            reference.hold(start)
    return Evaluator.alone(task, _in_precision(task, model)).evaluate(sets)


def _in_precision(task: Task, model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPES[task.config.train.precision])
    return model
