"""Measuring a checkpoint's eval loss again, in one process."""

import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from elastic.checkpoint.catalog import Catalog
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
from elastic.training.step.evaluation import Evaluator, Score
from elastic.training.step.feed import EvalSet


def rescore(run: Run, checkpoint: str | int = "best") -> dict[str, Any]:
    chosen = Catalog(run).select(checkpoint)
    job = Job.from_checkpoint(run, chosen)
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
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPES[job.config.train.precision])
    return Evaluator.alone(task, model).evaluate([EvalSet(one, task) for one in job.data.eval])
