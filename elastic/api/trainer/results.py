"""Between a stored run and the script's own objects: taking a checkpoint over, and bringing results back."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerState

from elastic.api.trainer.attributes import Attributes
from elastic.api.trainer.events import CARRIED, LOG, NAME, RECENT_LOGS, Remembered, new_state
from elastic.api.trainer.job import ScriptJob
from elastic.api.trainer.parcel import Parcel
from elastic.api.trainer.task import ScriptTask
from elastic.checkpoint.catalog import Checkpoint
from elastic.errors import ConfigError
from elastic.operations.importing import import_into
from elastic.runs.formats import Stored, parse
from elastic.runs.half_made import half_made
from elastic.runs.metrics import iter_metrics
from elastic.runs.run import Run
from elastic.training.callbacks import run_state_with, state_in
from elastic.training.setup.job import Job
from elastic.training.setup.model import checkpoint_weights, persistent_buffers

_EARLIER_LOG = "earlier-log.json"
_TRAINER_STATE = "trainer_state.json"


class _EarlierLog(Stored):
    """What was logged before the run was taken over."""

    entries: list[dict[str, Any]]


def take_over(job: ScriptJob, trainer: Any, source: Any, warn: Callable[[str], None]) -> None:
    """Make a checkpoint of `transformers.Trainer` the run's head. True means the last in `output_dir`."""
    run = Run(job.config.run_location)
    origin = run.history().origin if run.record() else None
    if origin or (run.record() and not half_made(run.folder)):
        # The same script is run again to resume, with the same argument.
        if source is True or Path(source).resolve().is_relative_to(Path(run.location).resolve()):
            return
        if origin and Path(origin.source).name == Path(source).resolve().name:
            return
        raise ConfigError(
            f"resume_from_checkpoint is {source}, but the run at {run.location} did not begin there. Leave "
            "it out to go on with that run, or choose another output_dir"
        )
    folder = _last_checkpoint(trainer.args.output_dir) if source is True else Path(source)
    try:
        state = TrainerState.load_from_json(str(folder / _TRAINER_STATE))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(
            f"resume_from_checkpoint: {folder} is not a checkpoint of Trainer, such as "
            f"out/checkpoint-500: {error}"
        ) from error
    carried = {name: getattr(state, name) for name in CARRIED} | {LOG: state.log_history[-RECENT_LOGS:]}
    attributes = {
        f"{kind}{f'#{number}' if number > 1 else ''}.{name}": value
        for kind, states in state.stateful_callbacks.items()
        for number, one in enumerate(states if isinstance(states, list) else [states], 1)
        for name, value in one["attributes"].items()
        if not isinstance(value, dict | list)
    }
    remembered = Remembered(state=carried, callbacks=attributes).model_dump()
    run.folder.write(_EARLIER_LOG, _EarlierLog(entries=state.log_history).to_bytes())
    import_into(job, folder.resolve(), warn=warn, run_state=run_state_with({NAME: remembered}))


def _last_checkpoint(output_dir: str) -> Path:
    steps = {
        int(step): path.parent
        for path in Path(output_dir).glob(f"checkpoint-*/{_TRAINER_STATE}")
        if (step := path.parent.name.removeprefix("checkpoint-")).isdecimal()
    }
    if not steps:
        raise ConfigError(
            f"resume_from_checkpoint is True, but {output_dir} has no checkpoint. Leave it out: a run that "
            "has begun is resumed without it"
        )
    return steps[max(steps)]


def restore_state(trainer: Any, job: ScriptJob, run: Run, last: Checkpoint) -> Remembered:
    """Give the script's `state` and callbacks what those in the workers had at the end."""
    remembered = Remembered(**state_in(last.manifest.run_state, NAME))
    trainer.state = new_state(trainer, run.history().total_steps(job.steps), int(job.steps_per_epoch))
    vars(trainer.state).update(remembered.state)
    entries = []
    if run.history().origin and run.folder.exists(_EARLIER_LOG):
        entries = parse(_EarlierLog, run.folder.read(_EARLIER_LOG), run.folder / _EARLIER_LOG).entries
    entries += [entry for row in iter_metrics(run) for entry in row.get("logged", {}).get(LOG, ())]
    # A number that was not finite is stored as null.
    trainer.state.log_history = [
        {key: math.nan if value is None else value for key, value in entry.items()} for entry in entries
    ]
    Attributes(trainer.callback_handler.callbacks).load(remembered.callbacks)
    return remembered


@torch.no_grad()
def load_weights(model: nn.Module, run: Run, checkpoint: Checkpoint) -> None:
    """In place, a tensor at a time, so that whatever holds the model or its parameters sees them."""
    task = ScriptTask(Job.from_checkpoint(run, checkpoint).config, Parcel.of(model, {}))
    empty = task.build_model()
    weights = checkpoint_weights(task, empty, checkpoint)
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name].whole())
    for name, buffer in persistent_buffers(empty).items():
        model.get_buffer(name).copy_(buffer)
