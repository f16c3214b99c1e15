"""The run's decisions in one order, as numbered files that are never changed."""

import math
import re
import threading
from collections.abc import Callable, Iterable
from functools import cached_property

from elastic.errors import DamagedRunError
from elastic.runs.events import AttemptBegan, Event, Extended, Restored, Rewound, RunEnded, SetAside
from elastic.runs.formats import Stored, parse
from elastic.runs.storage import Folder

_ENTRY_NAME = re.compile(r"(\d{8})\.json")


class JournalEntry(Stored):
    generation: int
    """The lease under which it was written."""
    event: Event


class History:
    """What the journal says, at one moment."""

    def __init__(self, entries: Iterable[JournalEntry] = ()) -> None:
        self.events: list[Event] = []
        self.generation = 0
        """The newest lease that has written."""
        self.ended: RunEnded | None = None
        """How the run ended, unless an attempt, an extension or a rewind has followed."""
        self.ended_generation = 0
        self._horizons: dict[int, float] = {}
        for entry in entries:
            if entry.generation < self.generation:
                continue
            self.generation = entry.generation
            self.events.append(entry.event)
            if isinstance(entry.event, RunEnded):
                self.ended, self.ended_generation = entry.event, entry.generation
            elif isinstance(entry.event, AttemptBegan | Extended | Rewound):
                self.ended = None

    @cached_property
    def last_attempt(self) -> int:
        return max((event.attempt for event in self.events if isinstance(event, AttemptBegan)), default=0)

    @property
    def extensions(self) -> list[Extended]:
        return [event for event in self.events if isinstance(event, Extended)]

    def total_steps(self, original: int) -> int:
        return self.extensions[-1].steps if self.extensions else original

    @cached_property
    def skipped_steps(self) -> frozenset[int]:
        return frozenset(step for event in self.events if isinstance(event, Rewound) for step in event.skip)

    @property
    def rollbacks(self) -> int:
        return sum(isinstance(event, Rewound) and event.automatic for event in self.events)

    @property
    def damaged(self) -> dict[str, str]:
        """The cause, by checkpoint name."""
        return {event.checkpoint: event.cause for event in self.events if isinstance(event, SetAside)}

    def on_lineage(self, attempt: int, step: int) -> bool:
        """Whether what `attempt` did at `step` is still the run. This decides for checkpoints and metrics."""
        return step <= self.horizon(attempt)

    def horizon(self, attempt: int) -> float:
        """The last step of `attempt` that nothing later has undone; infinite if none has been."""
        if attempt not in self._horizons:
            steps = (step for last_undone, step in self._undoings if attempt <= last_undone)
            self._horizons[attempt] = min(steps, default=math.inf)
        return self._horizons[attempt]

    @cached_property
    def _undoings(self) -> list[tuple[int, int]]:
        """Pairs of an attempt and a step: what attempts up to that one did past that step was undone."""
        restores = [(event.attempt - 1, event.step) for event in self.events if isinstance(event, Restored)]
        return restores + [(event.attempt, event.step) for event in self.events if isinstance(event, Rewound)]


class Journal:
    """Reads each entry once, so asking again costs one listing."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._entries: list[JournalEntry] = []
        self._lock = threading.Lock()

    def read(self) -> History:
        return History(self._catch_up())

    def append(self, generation: int, decide: Callable[[History], Event]) -> Event:
        """Add the event that `decide` makes of all before it. If another writer gets in first, ask again."""
        taken = 0
        while True:
            entries = self._catch_up(at_least=taken)
            entry = JournalEntry(generation=generation, event=decide(History(entries)))
            taken = len(entries) + 1
            if self._folder.create(_name(taken), entry.to_bytes()):
                return entry.event

    def _catch_up(self, at_least: int = 0) -> list[JournalEntry]:
        with self._lock:
            numbers = (_ENTRY_NAME.fullmatch(entry.name) for entry in self._folder.list())
            last = max([at_least, *(int(number[1]) for number in numbers if number)])
            if last < len(self._entries) and not self._folder.exists(_name(len(self._entries))):
                self._entries = []  # Not a stale listing: the run was deleted.
            # By number, not by listing: a listing may skip a file that is added while it runs.
            names = [_name(number) for number in range(len(self._entries) + 1, last + 1)]
            try:
                contents = self._folder.read_many(names)
            except FileNotFoundError as error:
                raise DamagedRunError(
                    f"the run's journal has a gap: {error}; restore it from a copy"
                ) from None
            self._entries = self._entries + [
                parse(JournalEntry, data, self._folder / name)
                for name, data in zip(names, contents, strict=True)
            ]
            return self._entries


def _name(number: int) -> str:
    return f"{number:08d}.json"
