"""Making a new run whose head is a checkpoint from elsewhere, as `fork` and `import` do.

That takes many writes, so the first is a marker and the last removes it. No driver takes a run that has the
marker, which is why a kill at any point cannot leave a run that starts from step 0.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from elastic.checkpoint.catalog import Catalog, Checkpoint
from elastic.checkpoint.manifest import MANIFEST, Manifest, Retention, checkpoint_name, step_and_attempt
from elastic.errors import ElasticError, InputError
from elastic.runs.events import Adopted, Event, Origin
from elastic.runs.half_made import clear_half_made, half_made, mark_half_made
from elastic.runs.lease import Lease
from elastic.runs.mirror import SPARE
from elastic.runs.run import Run
from elastic.runs.storage import Folder
from elastic.training.setup.job import Job

_NO_ATTEMPT = 0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adoption:
    job: Job
    run: Run
    generation: int
    event: Adopted

    @property
    def folder(self) -> Folder:
        """Where the checkpoint's files go."""
        return Catalog(self.run).folder / checkpoint_name(self.event.step, _NO_ATTEMPT)

    def commit(self, manifest: Manifest, events: Sequence[Event] = ()) -> Checkpoint:
        """Create the run around the files that `manifest` describes. Its journal begins with `events`."""
        place = {"step": self.event.step, "attempt": _NO_ATTEMPT, "generation": self.generation}
        policy = Retention.model_validate(self.job.config.checkpoint, from_attributes=True)
        # Having a parent tells a rollback that step 0 is not there to go back to.
        manifest = manifest.model_copy(update={**place, "parent": self.event.source, "retention": policy})
        self.run.check_writer(self.generation, _NO_ATTEMPT)
        self.job.register(self.run)
        self.folder.write(MANIFEST, manifest.encode())
        Catalog(self.run).commits.note(manifest)
        for event in (*events, self.event):
            self.run.append(event, self.generation)
        clear_half_made(self.run.folder)
        return Checkpoint(self.folder, manifest)


@contextmanager
def adopting(
    job: Job, how: Origin, source: str, step: int, warn: Callable[[str], None] = _log.warning
) -> Iterator[Adoption]:
    """Hold the job's run, which must be new or half made, until its first checkpoint is committed."""
    run = Run(job.config.run_location, warn)
    refuse_existing(run, how)
    with Lease.acquire(run) as lease:
        refuse_existing(run, how)
        was_half_made = half_made(run.folder) is not None
        mark_half_made(run.folder, how, source)
        run = _emptied(run)
        try:
            yield Adoption(job, run, lease.generation, Adopted(how=how, source=source, step=step))
        except InputError:
            # A refusal leaves the name as free as it found it. After any other failure the marker stays.
            with suppress(ElasticError):
                if not (was_half_made or run.record()):
                    clear_half_made(_emptied(run).folder)
            raise


def refuse_existing(run: Run, how: Origin) -> None:
    if run.record() and (run.history().origin or not half_made(run.folder)):
        raise InputError(
            f"there is already a run at {run.location}, and {how} only makes new ones; give this one "
            f"another name, or go on with `elastic train {run.location}`"
        )


def _emptied(run: Run) -> Run:
    """Without what an earlier try wrote. Each record goes before those that it would be missed beside."""
    for name in (SPARE, "journal"):
        (run.folder / name).delete_all()
    for name in ("last-commit.json", "run.json", "job.json"):
        run.folder.delete(name)
    checkpoints = Catalog(run).folder
    for entry in checkpoints.list():
        if (place := step_and_attempt(entry.name)) and place[1] == _NO_ATTEMPT:
            (checkpoints / entry.name).delete_all()
    return Run(run.location, run.warn)
