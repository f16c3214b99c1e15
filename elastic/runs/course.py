"""The config at a step: the one that the run began with, and the amendments that act by then.

The amendments cut a run into stages. In stage `n` the first `n` of them are in force.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from elastic.config.changes import (
    LENGTH,
    check_same_run,
    flattened,
    listed,
    may_change,
    values_of,
    with_values,
)
from elastic.config.schema import RunConfig
from elastic.config.validation import validate_section
from elastic.errors import ConfigError
from elastic.runs.events import Amendment
from elastic.runs.history import History
from elastic.runs.run import RunRecord

_STEPS, _EPOCHS = LENGTH
_SETS = ("data.train", "data.eval")


@dataclass(frozen=True)
class Course:
    first_steps: int = 0
    """The length that the run began with."""
    amendments: Sequence[Amendment] = ()
    had: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Every value that each amended key has been given, its first one first."""
    first_data: dict[str, Any] | None = None
    """The tokens that the run began with, if an amendment has ever changed them."""
    revision: int = 0
    """How many times it has been changed."""

    @classmethod
    def of(cls, record: RunRecord, history: History) -> "Course":
        recorded = [one for event in history.revisions for one in event.course]
        had, train = defaultdict[str, list[Any]](list), record.config["train"]
        had[_STEPS] = [train.get("steps"), record.steps, *(one.steps for one in recorded)]
        had[_EPOCHS] = [train.get("epochs")]
        for one in recorded:
            for key, change in one.changes.items():
                had[key] += [change.before, change.after]
        # A key that may change freely can have had another value by the time that it was amended.
        for key, first in flattened(record.config):
            if key in had and may_change(key):
                had[key].append(first)
        first_data = next((one.data.before for one in recorded if one.data), None)
        return cls(record.steps, history.course, dict(had), first_data, len(history.revisions))

    def stage_of(self, step: int) -> int:
        """That under which the step is made."""
        return bisect_left(self.amendments, step, key=lambda one: one.at_step)

    def stage_after(self, step: int) -> int:
        return bisect_right(self.amendments, step, key=lambda one: one.at_step)

    def span(self, stage: int) -> tuple[int, float]:
        """The step after which the stage begins, and its last. The last stage's is infinite."""
        bounds = [0, *(one.at_step for one in self.amendments)]
        return bounds[stage], bounds[stage + 1] if bounds[stage + 1 :] else math.inf

    def changed_since(self, step: int, stage: int) -> set[str]:
        """The keys that have been amended between the making of a step and this stage."""
        first, last = sorted((self.stage_of(step), stage))
        return {key for one in self.amendments[first:last] for key in one.changes}

    def steps(self, stage: int) -> int:
        """The run's length, as it was then planned."""
        return self.amendments[stage - 1].steps if stage else self.first_steps

    def data(self, stage: int) -> dict[str, Any] | None:
        """The stage's `PreparedData`. None if the run's data has never been amended."""
        return next(
            (one.data.after for one in reversed(self.amendments[:stage]) if one.data), self.first_data
        )

    def values(self, stage: int) -> dict[str, Any]:
        """The stage's value of each key that any amendment has set."""
        values = {key: had[0] for key, had in self.had.items()}
        for one in self.amendments[:stage]:
            values |= one.values
        return values | ({_EPOCHS: None} if values.get(_STEPS) else {})

    def config(self, other: RunConfig, stage: int) -> RunConfig:
        """The stage's config, from that of another. A new value of a key that may change freely stays."""
        present, values = values_of(other), self.values(stage)
        stays = {key for key in values if may_change(key) and present.get(key) not in self.had[key]}
        return with_values(other, {key: value for key, value in values.items() if key not in stays})

    def accept(self, record: RunRecord, given: RunConfig, stage: int) -> RunConfig:
        """The stage's config, from a user's. That may give each key any value that the key has had."""
        present, values = values_of(given), self.values(stage)
        known = {key for key in values if present.get(key) in self.had[key]} - {*LENGTH}
        if any(present[key] and present[key] in self.had.get(key, ()) for key in LENGTH):
            known |= {*LENGTH}
        for key in values.keys() & _SETS:
            # Files may have moved. The new paths serve the stages that have the same sets.
            if _sets(present[key]) != _sets(values[key]) and _sets(present[key]) in map(_sets, self.had[key]):
                known.add(key)
        # Validating fills in the keys that were added after the run began.
        expected = self.config(validate_section(RunConfig, record.config), stage)
        try:
            config = with_values(given, {key: values[key] for key in known})
        except ConfigError:
            check_same_run(expected, given)
            raise
        check_same_run(expected, config)
        return config


def described(amendment: Amendment) -> str:
    """One line, with the new values."""
    return listed(amendment.values) + (f", because {amendment.cause}" if amendment.cause else "")


def _sets(entries: list[Any] | None) -> list[tuple[str, float | None]] | None:
    """The names and weights in `data.train` or `data.eval`."""
    return entries and [(one["name"], one.get("weight")) for one in entries if isinstance(one, dict)]
