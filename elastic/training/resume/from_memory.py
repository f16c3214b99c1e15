"""Going on from the copies that earlier attempts left in the nodes' memory."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from elastic.checkpoint.memory.copies import Copy, Inventory
from elastic.checkpoint.memory.format import Record
from elastic.checkpoint.memory.source import CopySource
from elastic.errors import DamagedCheckpointError, RestoreMismatchError, TrainingFailedError
from elastic.ranks import Ranks
from elastic.runs.run import Run
from elastic.training.host import Host
from elastic.training.state import TrainingState


@dataclass(frozen=True)
class Found:
    copy: Copy
    record: Record


@dataclass(frozen=True)
class Route:
    """The copy to go on from, and the one whose save was cut short and must be made first."""

    newest: Found
    unsaved: Found | None

    @property
    def first(self) -> Found:
        return self.unsaved or self.newest


class MemoryRestorer:
    """Rank 0 chooses, and every rank reads its own ranges."""

    def __init__(self, state: TrainingState, run: Run, host: Host, ranks: Ranks) -> None:
        self._state, self._run, self._host, self._ranks = state, run, host, ranks
        self._inventory = Inventory(host.memories if ranks.leads else {})

    def has_copies(self) -> bool:
        return self._ranks.by_leader(lambda: not self._inventory.is_empty)

    def read_first(self, saved_step: int) -> Route | None:
        """Take the newest sound route that is no older than storage, and read its first copy."""
        routes = self._routes(saved_step)
        while route := self._ranks.by_leader(partial(next, routes, None)):
            if self._read(route.first):
                self._inventory.release(but=[route.first.copy, route.newest.copy])
                return route
        return None

    def read_newest(self, route: Route) -> None:
        """Once its first copy is being saved. The start is on record by then, so a fault ends the attempt."""
        if route.first.copy.step == route.newest.copy.step:
            return
        if not self._read(route.newest):
            self._inventory.release(but=[route.first.copy])
            self._ranks.gather(None)  # The first rank to raise ends the attempt.
            raise TrainingFailedError(
                f"the copy in memory of step {route.newest.copy.step} is damaged or gone"
            )
        self._state.engine.publish()

    def release(self) -> None:
        """Free all that earlier attempts left."""
        self._inventory.release()

    def _routes(self, saved_step: int) -> Iterator[Route]:
        copies = [
            one for one in self._inventory.copies(self._run.history().on_lineage) if one.step >= saved_step
        ]
        for newest in self._found(copies):
            saving = newest.record.saving
            if saving is None or saving <= saved_step:
                yield Route(newest, None)
            else:
                for unsaved in self._found([one for one in copies if one.step == saving]):
                    yield Route(newest, unsaved)

    def _found(self, copies: list[Copy]) -> Iterator[Found]:
        for copy in copies:
            with suppress(DamagedCheckpointError):
                yield Found(copy, self._source(copy).record())

    def _read(self, found: Found) -> bool:
        """Whether every rank could."""
        try:
            self._state.read_from(self._source(found.copy).reader(), found.record.contents)
        except (DamagedCheckpointError, RestoreMismatchError):
            return all(self._ranks.gather(False))
        return all(self._ranks.gather(True))

    def _source(self, copy: Copy) -> CopySource:
        return CopySource(copy, self._host.memories, self._host.node_id)
