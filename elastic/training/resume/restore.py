"""Filling the state at the start of an attempt: from memory, from the checkpoint on offer, or afresh."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from elastic.checkpoint.catalog import Catalog, Checkpoint
from elastic.checkpoint.manifest import Contents, Manifest
from elastic.checkpoint.node_copy import NodeCopy
from elastic.checkpoint.offer import MANIFEST_GONE, Commit, Offer, no_sound_checkpoint
from elastic.checkpoint.policy import ranked_score
from elastic.config.schema import RunConfig
from elastic.errors import DamagedCheckpointError, ElasticError, RestoreMismatchError, TrainingFailedError
from elastic.ranks import Ranks
from elastic.runs.events import Restored, SetAside, Worker
from elastic.runs.recorder import Recorder
from elastic.runs.writer import Writer
from elastic.training.resume.checkpointer import Checkpointer
from elastic.training.resume.crossing import Crossing
from elastic.training.resume.from_memory import MemoryRestorer, Route
from elastic.training.resume.probe import Prober, mismatch
from elastic.training.state import TrainingState


@dataclass
class Start:
    checkpoint: Checkpoint | None = None
    """The newest, whether or not the state was read from it."""
    scores: list[float] = field(default_factory=list)
    """The eval losses that compete for best, of this checkpoint and the older ones."""
    damaged: dict[str, str] = field(default_factory=dict)
    """The checkpoints that were passed over, and why."""
    warnings: list[str] = field(default_factory=list)
    route: Route | None = None
    """Set when the state comes from memory."""

    @property
    def contents(self) -> Contents | None:
        if self.route:
            return self.route.newest.record.contents
        return self.checkpoint.manifest if self.checkpoint else None

    @property
    def step(self) -> int:
        return self.contents.step if self.contents else 0

    @property
    def saved_step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def owed_step(self) -> int | None:
        """That of the save which was cut short, and which this attempt makes before it trains."""
        return self.route.unsaved.copy.step if self.route and self.route.unsaved else None

    @property
    def name(self) -> str | None:
        return self.checkpoint.name if self.checkpoint else None

    @property
    def run_state(self) -> dict[str, dict]:
        return self.contents.run_state if self.contents else {}


@dataclass(frozen=True)
class Restorer:
    config: RunConfig
    state: TrainingState
    prober: Prober
    catalog: Catalog
    ranks: Ranks
    memory: MemoryRestorer
    crossing: Crossing

    def restore(self, offer: Offer) -> Start:
        """Every rank ends on the same checkpoint. A run that has had one never starts again from zero."""
        if start := self._from_memory(offer):
            return start
        self.memory.release()
        name, older, damaged = offer.checkpoint, list(offer.older), dict(offer.damaged)
        while name:
            try:
                checkpoint = self._read(name)
            except DamagedCheckpointError as damage:
                damaged[name] = str(damage)
                name = older.pop().name if older else None
            else:
                return self._adopt(checkpoint, older, damaged)
        # Storage has the last word, whatever a host says.
        if not damaged and (committed := self.ranks.by_leader(self.catalog.last_commit)):
            # Not final: an attempt that was cut off may have committed it since the offer was made.
            raise TrainingFailedError(
                f"checkpoint {committed} is committed, and was not offered to the workers"
            )
        if damaged:
            raise no_sound_checkpoint(self.catalog.run.location, damaged)
        return self._start_afresh()

    def catch_up(self, start: Start, checkpointer: Checkpointer, recorder: Recorder | None) -> None:
        """Take over what the attempt that made the copies left undone."""
        if not (route := start.route):
            return
        checkpointer.cadence.set_clock(route.newest.record.cadence)
        if recorder:
            recorder.carry_over(route.newest.record.rows)
        if route.unsaved:
            checkpointer.begin_again(route.unsaved.record.contents)
            self.memory.read_newest(route)

    def record(self, start: Start, writer: Writer, node_id: str) -> list[str]:
        """From here on, what earlier attempts did past the start is no longer the run.

        Returns each rank's node.
        """
        workers = self.ranks.gather(Worker(rank=self.ranks.rank, pid=os.getpid(), node_id=node_id))
        restored = Restored(
            attempt=writer.attempt,
            step=start.step,
            checkpoint=start.name,
            workers=workers,
            saved_step=start.saved_step if start.route else None,
            owed_step=start.owed_step,
        )

        def append() -> None:
            for name, cause in start.damaged.items():
                self.catalog.run.append(SetAside(checkpoint=name, cause=cause), writer.generation)
            self.catalog.run.append(restored, writer.generation)

        self.ranks.by_leader(append)
        return [worker.node_id for worker in workers]

    def _from_memory(self, offer: Offer) -> Start | None:
        """Not while the newest checkpoint is known to be damaged: going back is what makes it again."""
        if offer.damaged or not self.memory.has_copies():
            return None
        try:
            checkpoint = (
                self.ranks.by_leader(partial(self._open, offer.checkpoint)) if offer.checkpoint else None
            )
        except DamagedCheckpointError:
            return None
        if not (route := self.memory.read_first(checkpoint.step if checkpoint else 0)):
            return None
        self.state.adopt()
        unsaved = route.unsaved and route.unsaved.record.contents
        kept = [*offer.older, checkpoint and checkpoint.manifest, unsaved]
        return Start(checkpoint, self._scores(one for one in kept if one), route=route)

    def _read(self, name: str) -> Checkpoint:
        """What any rank finds is raised on all. An outage is not damage, and comes first."""
        checkpoint = self.ranks.by_leader(partial(self._open, name))
        failure: ElasticError | None = None
        try:
            copy = NodeCopy(self.catalog.run).folder(name)
            self.state.read(checkpoint, copy, converts=self.crossing.converts(checkpoint.step))
        except ElasticError as error:
            failure = error
        if failures := [one for one in self.ranks.gather(failure) if one is not None]:
            raise min(failures, key=lambda one: isinstance(one, DamagedCheckpointError))
        return checkpoint

    def _open(self, name: str) -> Checkpoint:
        manifest = self.catalog.manifest(name)
        if not isinstance(manifest, Manifest):
            raise manifest or DamagedCheckpointError(MANIFEST_GONE)
        checkpoint = Checkpoint(self.catalog.folder / name, manifest)
        checkpoint.assets()
        return checkpoint

    def _adopt(self, checkpoint: Checkpoint, older: list[Commit], damaged: dict[str, str]) -> Start:
        self.state.adopt()
        scores = self._scores([*older, checkpoint.manifest])
        warnings = [
            f"checkpoint {name} is damaged ({cause}); set aside, going on from step {checkpoint.step}"
            for name, cause in damaged.items()
        ]
        return Start(checkpoint, scores, damaged, warnings + self._check(checkpoint))

    def _check(self, checkpoint: Checkpoint) -> list[str]:
        if self.crossing.converts(checkpoint.step):
            return []
        problem = None
        if (digest := self.state.digest()) != checkpoint.digest:
            problem = f"the state in memory has digest {digest}, not the {checkpoint.digest} that was saved"
        elif checkpoint.manifest.probe and self.crossing.can_probe(checkpoint.step):
            problem = mismatch(checkpoint.manifest.probe, self.prober.take(), self.config.train.precision)
        if problem is None:
            return []
        if self.config.checkpoint.verify_restore:
            raise RestoreMismatchError(
                f"the restore of {checkpoint.folder.location} failed its check: {problem}. Undo the change, "
                "or set checkpoint.verify_restore=false to go on with it."
            )
        return [f"going on although {problem}"]

    def _start_afresh(self) -> Start:
        return Start(warnings=self.state.initialise())

    def _scores(self, kept: Iterable[Commit | Contents]) -> list[float]:
        rivals = (one for one in kept if one.period == self.crossing.period)
        return [score for one in rivals if (score := ranked_score(one)) is not None]
