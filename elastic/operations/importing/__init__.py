"""Taking over a run that another trainer began: its weights, its optimizer's state and its step."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from elastic.checkpoint.manifest import Contents, Retention
from elastic.config.load import ConfigSource, load_config
from elastic.data.prepare import Progress
from elastic.errors import InputError
from elastic.operations.adopt import adopting, refuse_existing
from elastic.operations.importing.differences import check_adapter, differences
from elastic.operations.importing.formats.folders import is_foreign_checkpoint, read_foreign
from elastic.operations.importing.formats.foreign import Foreign
from elastic.operations.importing.matching import match
from elastic.operations.importing.writing import write_checkpoint
from elastic.runs.run import Run
from elastic.runs.storage import Folder
from elastic.training.optim.loss_scaler import LossScaler
from elastic.training.setup.job import Job, prepare
from elastic.training.setup.model import build_model, on_any_machine, ties

__all__ = ["Imported", "import_checkpoint", "import_into", "is_foreign_checkpoint"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Imported:
    run: str
    """The location of the run."""
    source: str
    kind: str
    """What wrote the source, such as `Trainer with DeepSpeed ZeRO-3 on 8 ranks`."""
    step: int
    total_steps: int
    size: int
    """The bytes of the state."""
    warnings: list[str]


def import_checkpoint(
    source: str | os.PathLike[str],
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    step: int | None = None,
    dry_run: bool = False,
    warn: Callable[[str], None] = _log.warning,
    progress: Progress | None = None,
) -> Imported:
    """Make another trainer's checkpoint the head of the config's run, which must be new.

    `step` is the number of steps that it had made, where it does not say. With `dry_run` no run is made.
    """
    loaded = load_config(config, overrides)
    refuse_existing(Run(loaded.run_location), "import")
    warnings: list[str] = []
    foreign = read_foreign(source, warnings.append)  # First, since tokenising can take hours.
    warnings.append(
        "the source's order of data cannot carry over. The run goes on in its own order, so until the end of "
        "this epoch some samples come again and others do not come"
    )
    if f"{Folder(loaded.run_location)}/".startswith(f"{Folder(source)}/"):
        warnings.append(f"the run is stored inside {source}, so deleting that would delete the run")
    return _take_over(foreign, prepare(loaded, progress), warnings, warn, progress, step, {}, dry_run)


def import_into(
    job: Job,
    source: str | os.PathLike[str],
    *,
    warn: Callable[[str], None] = _log.warning,
    progress: Progress | None = None,
    run_state: Mapping[str, Any] = {},
) -> Imported:
    """The same for a job that is already prepared, whose caller answers for the order of the data."""
    warnings: list[str] = []
    foreign = read_foreign(source, warnings.append)
    return _take_over(foreign, job, warnings, warn, progress, None, run_state, dry_run=False)


def _take_over(
    foreign: Foreign,
    job: Job,
    warnings: list[str],
    warn: Callable[[str], None],
    progress: Progress | None,
    step: int | None,
    run_state: Mapping[str, Any],
    dry_run: bool,
) -> Imported:
    task = on_any_machine(job.task())
    model = build_model(task)
    with _naming(foreign):
        check_adapter(foreign, task)
        matched = match(foreign, task, model)
        step = step or foreign.step or _step_of_a_loop(foreign, matched.updates, warnings)
        if not 0 < step <= job.steps:
            raise InputError(
                f"it is at step {step:,}, and the config's run is {job.steps:,} steps long; train.steps "
                "counts from the start of the source's run"
            )
        warnings += [*matched.warnings, *differences(foreign, matched, job, task, model, step)]
    for warning in warnings:
        warn(warning)
    size = sum(tensor.nbytes for tensor in matched.tensors.values())
    imported = Imported(
        job.config.run_location, foreign.location, foreign.kind, step, job.steps, size, warnings
    )
    if dry_run:
        return imported
    contents = Contents(
        step=step,
        attempt=0,
        generation=0,
        parent=None,
        retention=Retention.model_validate(job.config.checkpoint, from_attributes=True),
        optimizer={"updates": matched.updates or step, **_loss_scale(foreign, job)},
        run_state=dict(run_state),
        ties=ties(model),
        base=matched.base,
    )
    tell = partial(progress, "importing") if progress else lambda done, total: None
    with adopting(job, "import", foreign.location, step, warn) as adoption, _naming(foreign):
        adoption.commit(write_checkpoint(adoption.folder, contents, matched.tensors, job.files(), tell))
    return imported


def _step_of_a_loop(foreign: Foreign, updates: int | None, warnings: list[str]) -> int:
    """A script's own counter may start at 0 or count micro-batches, so the optimizer's is believed."""
    if updates is None:
        raise InputError(
            "its optimizer does not count its updates; give the steps that it had made as --step"
        )
    if foreign.counters and updates not in foreign.counters.values():
        said = ", ".join(f"{name} is {count:,}" for name, count in foreign.counters.items())
        warnings.append(
            f"its {said}, and its optimizer has made {updates:,} updates, which is taken as the step; "
            "--step gives another"
        )
    return updates


def _loss_scale(foreign: Foreign, job: Job) -> dict[str, float]:
    scaler = LossScaler(job.config)
    if foreign.loss_scale and scaler.can_shrink:
        return scaler.state() | {
            "loss_scale": foreign.loss_scale.scale,
            "clean_steps": foreign.loss_scale.clean_steps,
        }
    return scaler.state()


@contextmanager
def _naming(foreign: Foreign) -> Iterator[None]:
    """A refusal speaks of the source as "it"."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot import {foreign.location}: {error}") from error
