"""The loop's side of the copies in memory: whether they can be made, when, and what goes into one."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from elastic.checkpoint.manifest import Contents
from elastic.checkpoint.memory.copier import Copier, NoMemoryError
from elastic.checkpoint.memory.format import Record
from elastic.checkpoint.memory.pace import BUDGET, Pace
from elastic.checkpoint.snapshot import Snapshot
from elastic.runs.progress import Copying
from elastic.runs.recorder import Recorder
from elastic.training.host import Host
from elastic.training.policy.cadence import Cadence
from elastic.training.state import TrainingState


@dataclass
class Copies:
    """Every rank makes the same calls in the same order."""

    every: int | str
    state: TrainingState
    cadence: Cadence
    host: Host
    attempt: int
    recorder: Recorder | None
    start_step: int
    release_older: Callable[[], None]
    """Frees the copies that the attempt was restored from. Only the first call does any work."""

    def __post_init__(self) -> None:
        self._pace = Pace(self.every)
        self._copier: Copier | None = None
        self._is_open = False
        self._last_step, self._last_ended = self.start_step, 0.0

    def are_made(self) -> bool:
        """The first call finds out. That is after a step, when training has taken its own memory."""
        if not self._is_open:
            self._is_open = True
            self._copier = self._open()
        return self._copier is not None

    def is_due(self, step: int) -> bool:
        return self._follows(step) and step >= self._last_step + self._pace.every

    def take(self, contents: Contents, saving: int | None) -> Snapshot | None:
        """`saving` is the step of the save in flight. The snapshot of that step may be saved from."""
        step, is_first = contents.step, self._last_step <= self.start_step
        if not self._follows(step):
            return None
        assert self._copier is not None
        step_seconds = (
            math.inf if is_first else (time.perf_counter() - self._last_ended) / (step - self._last_step)
        )
        self.finish()
        rows = self.recorder.unflushed() if self.recorder else []
        record = Record(contents, saving, rows, self.cadence.clock())
        when_whole = self.release_older if step > self.start_step else lambda: None
        snapshot = self._copier.start(record, self.state.pieces(), step_seconds, when_whole)
        self._last_step, self._last_ended = step, time.perf_counter()
        return snapshot

    def settle(self) -> None:
        """Return once the state may be changed."""
        if self._copier:
            self._copier.settle()

    def finish(self) -> None:
        """Wait until the last copy is whole on every node."""
        if self._copier and (timing := self._copier.finish()):
            self._pace.observe(timing)
            self._tell(self._copier)

    def close(self) -> None:
        if self._copier:
            self._copier.close()

    def _follows(self, step: int) -> bool:
        """Whether this step can be copied. If not, older copies would only take up room."""
        if not self.are_made() and step > self.start_step:
            self.release_older()
        return self.are_made()

    def _open(self) -> Copier | None:
        host = self.host
        if self.every == "never" or not host.memories:
            cause = "checkpoint.copy_every is never" if host.memories else "nothing outlives these workers"
        else:
            try:
                copier = Copier(self.state.pieces(), host.memories, host.node_id, self.attempt, host.reached)
            except NoMemoryError as error:
                cause = str(error)
                if self.recorder:
                    warning = f"no copies in memory, so a crash loses the steps since the last save: {cause}"
                    self.recorder.notice(warning, "warning")
            else:
                self._tell(copier)
                return copier
        if self.recorder:
            self.recorder.copying(Copying(every=None, detail=cause))
        return None

    def _tell(self, copier: Copier) -> None:
        if self.recorder:
            every = self._pace.every
            costly = every > 1 and self.every == "auto"
            detail = f"more often would take over {BUDGET:.0%} of the time, or overlap" if costly else ""
            self.recorder.copying(Copying(every=every, twins=copier.has_twins, detail=detail))
