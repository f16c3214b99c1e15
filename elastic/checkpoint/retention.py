"""Keeping a run's checkpoints. This is the only code that deletes one, whichever host runs the workers."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Literal

from elastic.checkpoint.catalog import Catalog, Checkpoint, Survey, judged, step_of
from elastic.checkpoint.manifest import MANIFEST, Manifest, step_and_attempt
from elastic.checkpoint.offer import Commit, Offer, no_sound_checkpoint
from elastic.errors import CheckpointError, LeaseLostError, StorageError
from elastic.runs.events import Discarded, Restored
from elastic.runs.history import History
from elastic.runs.lease import Lease
from elastic.runs.run import Run
from elastic.runs.writer import Writer

DAMAGED_TO_KEEP = 2
"""Enough to look into a fault, without letting a bad disk fill up."""
_DISPLACING = {"best", "rollback", "clean"}
"""The rules under which an old checkpoint takes the place of another."""

Unneeded = Literal["held", "rewound", "damaged", "unreadable"]
"""The kinds of checkpoint that stay until a user asks for them to be deleted."""

_log = logging.getLogger(__name__)


class Keeper:
    """Offers each attempt a checkpoint, and applies the retention policy to the commits that it reports.

    Its list of checkpoints comes from the manifests, and each is read once, so a save costs the same however
    many are kept. It deletes in the background, and only on the strength of a checkpoint that was just
    verified, by a save or a restore.
    """

    def __init__(
        self,
        run: Run,
        reached: Callable[..., None] = lambda phase, step: None,
        known: Mapping[str, Manifest] = {},
    ) -> None:
        """`known` are manifests, by name, that have just been read."""
        self.checkpoints: list[Checkpoint] = []
        """Oldest first. The list is replaced whole, so any thread may read it."""
        self._catalog, self._reached = Catalog(run), reached
        self._known_at_first, self._history = known, History()
        self.writer = Writer(0, 0)
        """The attempt that it serves."""
        self._verified: str | None = None
        """The newest checkpoint that this attempt has restored or committed."""
        self._has_restored = False
        self._is_behind = False
        self._lock = threading.RLock()
        self._doomed: deque[tuple[str, int]] = deque()
        """Each name that awaits deletion, and the step that displaced it."""
        self._deleter = ThreadPoolExecutor(1, "elastic-retention")
        self._deleting: Future[None] | None = None

    def begin_attempt(self, writer: Writer) -> Offer:
        """Rebuild the list from storage. A run that has had a checkpoint is never offered a fresh start."""
        with self._lock:
            if writer < self.writer:
                raise LeaseLostError(f"attempt {self.writer.attempt} has replaced attempt {writer.attempt}")
            self.writer, self._verified, self._has_restored = writer, None, False
            self._deleting = None  # It may have been fenced off as the attempt changed. The names stay due.
            survey = self._survey()
            # An older one is no reason to set anything aside: it counts again once its files are put back.
            head = self.checkpoints[-1].step if self.checkpoints else 0
            damaged = {name: cause for name, cause in survey.unreadable.items() if step_of(name) > head}
            if self.checkpoints:
                *older, newest = self.checkpoints
                commits = [Commit.of(one.name, one.manifest) for one in older]
                return Offer(newest.name, commits, damaged)
            damaged = {name: self._catalog.explain(name, cause) for name, cause in damaged.items()}
            if not damaged and (step := self._history.durable_step):
                damaged[f"step {step}"] = "the journal says that it was saved, and it is missing"
            if damaged:
                raise no_sound_checkpoint(self._catalog.run.location, damaged)
            return Offer()

    def follow_restore(self, writer: Writer) -> bool:
        """Once the attempt has recorded its start, clear away what earlier ones left. True that once."""
        with self._lock:
            if writer != self.writer or self._has_restored:
                return False
            restored = self._catalog.run.history().last(Restored)
            if restored and restored.attempt == writer.attempt:
                self._verified = restored.checkpoint
                self._sweep()
                self._has_restored = True
            return self._has_restored

    def register(self, writer: Writer, name: str) -> None:
        """Take in a commit that the workers have reported. An attempt that has been replaced has no say."""
        with self._lock:
            if writer != self.writer:
                return
            missed_one, self._is_behind = self._is_behind, True
            self._raise_failure()
            self.follow_restore(writer)
            self._verified = name
            if missed_one or not self._add(name):
                self._sweep()
            self._is_behind = False

    def durable_step(self) -> int:
        """That of the newest commit in storage, reported or not."""
        lineage = self._catalog.survey(self._known()).lineage
        return lineage[-1].step if lineage else 0

    def flush(self) -> None:
        """Return once all that is due has been deleted, or refused by storage."""
        self._deleter.submit(self._delete_doomed).result()

    def close(self) -> None:
        """Call when no attempt is left. One that was cut off may have gone on writing since the last look."""
        try:
            with self._lock:
                if not self.follow_restore(self.writer) and self._has_restored:
                    self._sweep()
        except StorageError as error:
            _log.warning("old checkpoints are left undeleted: %s", error)
        self.flush()

    def _add(self, name: str) -> bool:
        """False if storage is not as the list has it."""
        manifest = self._catalog.manifest(name)
        if not isinstance(manifest, Manifest):
            return False
        newest = Checkpoint(self._catalog.folder / name, manifest)
        self.checkpoints = judged([*self.checkpoints, newest], self._history)
        if not all(self._is_there(one) for one in self.checkpoints[:-1] if _displaces(one)):
            return False
        self._doom(self._unwanted())
        return True

    def _known(self) -> Mapping[str, Manifest]:
        return {
            one.name: one.manifest for one in self.checkpoints if not _displaces(one)
        } or self._known_at_first

    def _survey(self) -> Survey:
        doomed = {name for name, _ in list(self._doomed)}
        survey = self._catalog.survey(self._known())
        self._known_at_first, self._history = {}, self._catalog.run.history()
        settled = [one for one in survey.lineage if one.name not in doomed and self._is_settled(one.name)]
        self.checkpoints = judged(settled, self._history)
        return survey

    def _is_settled(self, name: str) -> bool:
        """Whether no save can be in flight there. The workers do not wait for us before they save again."""
        step, attempt = step_and_attempt(name) or (0, 0)
        return attempt < self.writer.attempt or step <= step_of(self._verified)

    def _sweep(self) -> None:
        survey = self._survey()
        self._doom([name for name in survey.leftovers if self._is_settled(name)])
        if self.checkpoints and self.checkpoints[-1].name == self._verified:
            spoilt = [name for name in survey.damaged if self._is_spoilt(name)]
            self._doom(self._unwanted() + spoilt[:-DAMAGED_TO_KEEP])
        # A worker may have been killed between a manifest and its copy.
        for one in self.checkpoints:
            if one.name in survey.unnoted:
                self._catalog.commits.add(one.name, one.manifest)

    def _is_spoilt(self, name: str) -> bool:
        """Whether its weights themselves are damaged, and the run has gone back to before them."""
        step, attempt = step_and_attempt(name) or (0, 0)
        return ".safetensors " in self._history.damaged[name] and not self._history.saved_on_lineage(
            attempt, step
        )

    def _is_there(self, checkpoint: Checkpoint) -> bool:
        return isinstance(self._catalog.manifest(checkpoint.name), Manifest)

    def _unwanted(self) -> list[str]:
        return [one.name for one in self.checkpoints if not one.kept_for]

    def _doom(self, names: list[str]) -> None:
        self.checkpoints = [one for one in self.checkpoints if one.name not in names]
        due = {name for name, _ in list(self._doomed)}
        self._doomed.extend((name, step_of(self._verified)) for name in names if name not in due)
        if self._doomed:
            self._deleting = self._deleter.submit(self._delete_doomed)

    def _delete_doomed(self) -> None:
        """Training need not stop for what storage will not delete just now: each commit tries again."""
        for name, step in list(self._doomed):
            try:
                self._catalog.run.check_writer(*self.writer)
                _delete(self._catalog, name, partial(self._reached, "delete.uncommitted", step))
            except StorageError as error:
                _log.warning("checkpoint %s is not deleted yet: %s", name, error)
            else:
                self._reached("delete.done", step)
                self._doomed.remove((name, step))

    def _raise_failure(self) -> None:
        if self._deleting and self._deleting.done():
            deleting, self._deleting = self._deleting, None
            deleting.result()


def discard(run: Run, kinds: Collection[Unneeded]) -> list[str]:
    """At a user's request, which the journal records, delete these kinds of checkpoint. Returns their names.

    It takes the lease, so the run must not be running.
    """
    catalog = Catalog(run)
    with Lease.acquire(run) as lease:
        survey = catalog.survey()
        by_kind = {
            "held": [one.name for one in survey.lineage if one.kept_for == ["held"]],
            "rewound": survey.rewound,
            "damaged": survey.damaged,
            "unreadable": [*survey.unreadable],
        }
        if "unreadable" in kinds and survey.unreadable and not survey.lineage:
            raise CheckpointError(
                f"{run.location} has no sound checkpoint, so the unreadable ones are all it has"
            )
        if names := sorted({name for kind in kinds for name in by_kind[kind]}):
            run.append(Discarded(checkpoints=names), lease.generation)
        # With those of an earlier request that was cut short.
        names += sorted(run.history().discarded.intersection(survey.leftovers))
        for name in names:
            _delete(catalog, name)
    return names


def _delete(catalog: Catalog, name: str, uncommitted: Callable[[], None] = lambda: None) -> None:
    """The commit is undone first: a kill part-way then leaves a leftover, not a checkpoint with holes."""
    catalog.commits.remove(name)
    (catalog.folder / name).delete(MANIFEST)
    uncommitted()
    (catalog.folder / name).delete_all()


def _displaces(checkpoint: Checkpoint) -> bool:
    """Its manifest is read again before it counts, or a damaged best could cost the run its second best."""
    return not _DISPLACING.isdisjoint(checkpoint.kept_for)
