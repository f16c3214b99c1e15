"""What the journal says at one moment."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

from pydantic import BaseModel

from elastic.runs.events import (
    Adopted,
    Amended,
    Amendment,
    AttemptBegan,
    AttemptEnded,
    Discarded,
    Event,
    Extended,
    Held,
    Reason,
    Restored,
    Rewound,
    RunEnded,
    SetAside,
)
from elastic.runs.formats import Stored

E = TypeVar("E")
_ROUTINE = (AttemptBegan, Restored, AttemptEnded, RunEnded)
"""Every restart adds these, so a summary keeps only the newest of each."""


class JournalEntry(Stored):
    number: int = 0
    """That in its file's name."""
    generation: int
    """The lease under which it was written."""
    event: Event


Source = Callable[[int, int], Iterable[JournalEntry]]
"""The entries that a slice from one count to another would give."""


class Undoing(NamedTuple):
    """What attempts up to `attempt` did past `step` was undone, by the event with `earlier` before it."""

    attempt: int
    step: int
    earlier: int
    saved_step: int | None = None
    """Set when their saves were given up from an earlier step on, to be made again from memory."""


class Summary(BaseModel):
    """All that going on with a run needs of its journal. A restart adds four numbers to it."""

    entries: int = 0
    event_count: int = 0
    """Fewer than `entries` if a driver wrote after it was replaced."""
    generation: int = 0
    ended_generation: int = 0
    first_began: float | None = None
    reasons: dict[Reason, int] = {}
    spared: dict[Reason, int] = {}
    """Of those attempts, the ones that were restored from memory."""
    standing: list[Event] = []
    """In order: the newest of each routine kind, and all of every other kind."""
    undoings: list[Undoing] = []

    def with_entries(self, entries: Iterable[JournalEntry]) -> "Summary":
        summary = self.model_copy(update={name: copy(value) for name, value in self})
        for entry in entries:
            summary.entries += 1
            if entry.generation >= summary.generation:
                summary.generation = entry.generation
                summary._add(entry.event)
        return summary

    def _add(self, event: Event) -> None:
        match event:
            case AttemptBegan():
                self.first_began = event.time if self.first_began is None else self.first_began
                self.reasons[event.reason] = self.reasons.get(event.reason, 0) + 1
            case Restored():
                self.undoings.append(
                    Undoing(event.attempt - 1, event.step, self.event_count, event.saved_step)
                )
                began = next((one for one in self.standing if isinstance(one, AttemptBegan)), None)
                if began and event.restored_from == "memory":
                    self.spared[began.reason] = self.spared.get(began.reason, 0) + 1
            case Rewound() | Amended():
                self.undoings.append(Undoing(event.attempt, event.step, self.event_count))
            case RunEnded():
                self.ended_generation = self.generation
        if isinstance(event, _ROUTINE):
            self.standing = [one for one in self.standing if one.kind != event.kind]
        self.standing.append(event)
        self.event_count += 1


class History:
    """It holds a summary, and is small to send. Only `events` and `since` go back to the entries."""

    def __init__(self, entries: Iterable[JournalEntry] = ()) -> None:
        held = [*entries]
        self.summary = Summary().with_entries(held)
        self._source: Source = partial(_slice, held)

    @classmethod
    def from_summary(cls, summary: Summary, source: Source) -> "History":
        history = cls()
        history.summary, history._source = summary, source
        return history

    def __reduce__(self) -> tuple[object, ...]:
        return History.from_summary, (self.summary, self._source)

    @cached_property
    def events(self) -> list[Event]:
        """This reads the whole journal, so it has no place in a step, a save or a restart."""
        return [*self.since(History())]

    def since(self, earlier: "History") -> Iterator[Event]:
        generation = earlier.generation
        for entry in self._source(earlier.summary.entries, self.summary.entries):
            if entry.generation >= generation:
                generation = entry.generation
                yield entry.event

    def last(self, *kinds: type[E]) -> E | None:
        """The newest event that is of one of these kinds."""
        return next((event for event in reversed(self.summary.standing) if isinstance(event, kinds)), None)

    @property
    def generation(self) -> int:
        """The newest lease that has written."""
        return self.summary.generation

    @property
    def ended(self) -> RunEnded | None:
        """How the run ended, unless an attempt, an amendment or a rewind has followed."""
        last = self.last(RunEnded, AttemptBegan, Amended, Extended, Rewound)
        return last if isinstance(last, RunEnded) else None

    @property
    def ended_generation(self) -> int:
        return self.summary.ended_generation

    @property
    def origin(self) -> Adopted | None:
        """Where its first checkpoint came from, if the run did not begin at step 0."""
        return self.last(Adopted)

    @property
    def first_step(self) -> int:
        """The first that the run made itself."""
        return self.origin.step + 1 if self.origin else 1

    @property
    def last_attempt(self) -> int:
        return began.attempt if (began := self.last(AttemptBegan)) else 0

    @property
    def first_began(self) -> float | None:
        """When the first attempt began."""
        return self.summary.first_began

    def count_attempts(self, *reasons: Reason) -> int:
        """How many began for one of these reasons."""
        return sum(self.summary.reasons.get(reason, 0) for reason in reasons)

    def count_spared(self, *reasons: Reason) -> int:
        """How many of them were restored from memory."""
        return sum(self.summary.spared.get(reason, 0) for reason in reasons)

    @property
    def decisions(self) -> list[Event]:
        """Every event but the beginnings, restores and ends."""
        return [event for event in self.summary.standing if not isinstance(event, _ROUTINE)]

    @cached_property
    def revisions(self) -> list[Amended]:
        """Every event that has changed the course."""
        return [
            Amended(time=one.time, attempt=0, step=one.at_step, course=[one.amendment])
            if isinstance(one, Extended)
            else one
            for one in self.decisions
            if isinstance(one, Amended | Extended)
        ]

    @cached_property
    def course(self) -> list[Amendment]:
        """The amendments that stand, by step. One that the run has gone back past acts again at its step."""
        course: list[Amendment] = []
        for event in self.revisions:
            course = [*(one for one in course if one.at_step < event.step), *event.course]
        return course

    def period_of(self, step: int) -> int:
        """The step after which evaluations have measured what this step's does."""
        return max((one.at_step for one in self.course if one.new_period and one.at_step < step), default=0)

    @property
    def rewinds(self) -> list[Rewound]:
        return [event for event in self.decisions if isinstance(event, Rewound)]

    def total_steps(self, original: int) -> int:
        return self.course[-1].steps if self.course else original

    @cached_property
    def skipped_steps(self) -> frozenset[int]:
        return frozenset(
            step for one in self.decisions if isinstance(one, Rewound | Amended) for step in one.skip
        )

    @property
    def rollbacks(self) -> int:
        return sum(rewind.automatic and not rewind.mismatch for rewind in self.rewinds)

    @property
    def wrong_nodes(self) -> set[str]:
        """Those that an audit has shown to compute wrongly."""
        return {node for rewind in self.rewinds if rewind.mismatch for node in rewind.mismatch.culprits}

    @cached_property
    def damaged(self) -> dict[str, str]:
        """The cause, by checkpoint name."""
        return {event.checkpoint: event.cause for event in self.decisions if isinstance(event, SetAside)}

    @cached_property
    def held(self) -> frozenset[str]:
        return self._named_by(Held)

    @cached_property
    def discarded(self) -> frozenset[str]:
        return self._named_by(Discarded)

    def _named_by(self, kind: type[Held | Discarded]) -> frozenset[str]:
        return frozenset(name for one in self.decisions if isinstance(one, kind) for name in one.checkpoints)

    @property
    def last_restored(self) -> int:
        """The last attempt that has recorded its start. No later one can have stored anything."""
        return restored.attempt if (restored := self.last(Restored)) else 0

    @property
    def durable_step(self) -> int:
        """A step of which the run is known to have had a checkpoint, and which it has not gone back past."""
        step = 0
        for event in self.summary.standing:
            if isinstance(event, Restored):
                step = event.durable_step
            elif isinstance(event, Rewound | Adopted):
                step = event.step
            elif isinstance(event, RunEnded):
                step = max(step, event.step)
        return step

    def on_lineage(self, attempt: int, step: int) -> bool:
        """Whether what `attempt` did at `step` is still the run. This decides for copies and metrics."""
        return step <= self.horizon(attempt)

    def saved_on_lineage(self, attempt: int, step: int) -> bool:
        """The same for a checkpoint. One that was not committed by the next restore never counts."""
        attempts, horizons = self._saved_horizons
        return step <= horizons[bisect_left(attempts, attempt)]

    def horizon(self, attempt: int) -> float:
        """The last step of `attempt` that nothing later has undone; infinite if none has been."""
        attempts, horizons = self._horizons
        return horizons[bisect_left(attempts, attempt)]

    def first_attempt_past(self, step: int) -> int:
        """No earlier attempt did anything past `step` that is still the run."""
        return 1 + max((one.attempt for one in self.summary.undoings if one.step <= step), default=-1)

    def undone_past(self, since: int) -> float:
        """The lowest step that the run has gone back to after its first `since` events; infinite if none."""
        return min((one.step for one in self.summary.undoings if one.earlier >= since), default=math.inf)

    @cached_property
    def _horizons(self) -> tuple[list[int], list[float]]:
        return _lowest_from_each((one.attempt, one.step) for one in self.summary.undoings)

    @cached_property
    def _saved_horizons(self) -> tuple[list[int], list[float]]:
        return _lowest_from_each(
            (one.attempt, one.step if one.saved_step is None else one.saved_step)
            for one in self.summary.undoings
        )


def _lowest_from_each(undone: Iterable[tuple[int, int]]) -> tuple[list[int], list[float]]:
    """The attempts in order, and for each the lowest step that it or a later one was undone to."""
    ordered = sorted(undone)
    lowest = accumulate((step for _, step in reversed(ordered)), min, initial=math.inf)
    return [attempt for attempt, _ in ordered], [*lowest][::-1]


def _slice(entries: Sequence[JournalEntry], start: int, stop: int) -> Sequence[JournalEntry]:
    return entries[start:stop]
