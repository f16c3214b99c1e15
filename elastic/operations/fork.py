"""A new run that goes on from another's checkpoint, and owes it nothing afterwards."""

import logging
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from elastic.checkpoint.catalog import ASSETS, Catalog, Checkpoint
from elastic.checkpoint.manifest import MANIFEST, checksum
from elastic.checkpoint.verify import verify
from elastic.config.changes import is_among, may_amend, may_change
from elastic.config.load import load_config
from elastic.config.model import SCRIPT
from elastic.data.prepare import Progress
from elastic.errors import CheckpointError, DamagedCheckpointError, InputError, StorageError
from elastic.operations.adopt import adopting, refuse_existing
from elastic.operations.locate import config_of
from elastic.operations.steering.proposal import Proposal, key_of, propose
from elastic.operations.steering.settle import Effect, settle
from elastic.runs.course import Course
from elastic.runs.events import Amended
from elastic.runs.parallel import in_parallel
from elastic.runs.run import Run
from elastic.runs.storage import Folder
from elastic.training.setup.job import Job
from elastic.training.step import reference

_TRIES = 20
"""A parent that is running may delete its newest checkpoint while that is being copied."""
_FILES_AT_ONCE = 4
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fork:
    run: Run
    step: int
    effect: Effect | None
    """That of its own amendment, if it has one."""


def fork_run(
    parent: Run,
    name: str,
    overrides: Sequence[str] = (),
    *,
    checkpoint: str | int = "latest",
    rewarm: int | None = None,
    progress: Progress | None = None,
) -> Fork:
    """The fork has all of its parent's amendments and skipped batches, and `overrides` as one more."""
    if any(is_among(key_of(one), ["name", "storage"]) for one in overrides):
        raise InputError("a fork lives in its parent's storage, under NAME; give neither name nor storage")
    free = [one for one in overrides if may_change(key_of(one)) and not may_amend(key_of(one))]
    amending = [one for one in overrides if one not in free]
    config = load_config(config_of(parent).as_given() | {"name": name}, free)
    if config.task.type == SCRIPT:
        raise InputError(
            "this run belongs to a script that uses elastic.Trainer, and a fork would have none; copy the "
            "script's output_dir instead, and amend or rewind the copy"
        )
    refuse_existing(Run(config.run_location), "fork")
    proposal: Proposal | None = None
    for _ in range(_TRIES):
        source, history = _select(parent, checkpoint), parent.history()
        course, step, effect = Course.of(parent.require_record(), history), source.step, None
        try:
            saved = replace(Job.from_checkpoint(parent, source), config=config)
            if amending and not (proposal and proposal.fits(course, step)):
                proposal = propose(
                    parent, config, step, amending, rewarm=rewarm, job=saved, progress=progress
                )
            amendments = [*course.amendments]
            if proposal:
                effect = settle(proposal, course, step, has_finished=_finished_at(parent, step))
                amendments[course.stage_of(step) :] = effect.course
            inherited = Amended(attempt=0, step=step, course=amendments, skip=sorted(history.skipped_steps))
            return Fork(_make(parent, source, saved, course, inherited), step, effect)
        except (FileNotFoundError, DamagedCheckpointError, StorageError) as error:
            if any(one.name == source.name for one in Catalog(parent).kept()):
                raise _in(source, error) from None
    raise CheckpointError(
        f"{parent.location} deletes its checkpoints sooner than they can be copied; fork one that "
        "checkpoint.keep_every keeps, or stop the run first"
    )


def _select(parent: Run, which: str | int) -> Checkpoint:
    try:
        return Catalog(parent).select(which)
    except DamagedCheckpointError:
        raise
    except CheckpointError as error:
        raise InputError(str(error)) from None


def _finished_at(run: Run, step: int) -> bool:
    ended = run.history().ended
    return ended is not None and (ended.state, ended.step) == ("finished", step)


def _make(parent: Run, source: Checkpoint, job: Job, course: Course, inherited: Amended) -> Run:
    """The fork's record is the parent's first config, so that the same amendments lead to the same steps."""
    files = job.at(course, course.stage_of(source.step)).files()
    files = {ASSETS + name: data for name, data in files.items()}
    with adopting(
        job.at(course, 0), "fork", parent.location, source.step, parent.warn or _log.warning
    ) as new:
        _copy(source.folder, new.folder, but={MANIFEST, *files})
        # Scored again, under an amended config, they would differ in their last bits.
        (new.run.folder / reference.FOLDER).delete_all()
        _copy(parent.folder / reference.FOLDER, new.run.folder / reference.FOLDER)
        for name, data in files.items():
            new.folder.write(name, data)
        checksums = source.manifest.files | {name: checksum(data) for name, data in files.items()}
        manifest = source.manifest.model_copy(update={"files": checksums})
        verify(Checkpoint(new.folder, manifest))
        new.commit(manifest, [inherited] if inherited.course or inherited.skip else [])
    return new.run


def _copy(source: Folder, target: Folder, but: Collection[str] = ()) -> None:
    names = [one.name for one in source.list(recursive=True) if not (one.is_dir or one.name in but)]
    in_parallel(partial(_copy_file, source, target), names, _FILES_AT_ONCE)


def _copy_file(source: Folder, target: Folder, name: str) -> None:
    if path := source.local_path:
        target.upload(name, path / name)
        return
    with tempfile.TemporaryDirectory(prefix="elastic-fork-") as scratch:
        source.download(name, Path(scratch, "file"))
        target.upload(name, Path(scratch, "file"))


def _in(source: Checkpoint, error: Exception) -> Exception:
    if isinstance(error, StorageError):
        return error
    return DamagedCheckpointError(f"{source.folder.location} is damaged ({error}); fork another checkpoint")
