"""What the config and the journal together say about each step."""

import math
from typing import Any

from elastic.config.schema import RunConfig
from elastic.runs.journal import History
from elastic.training.optim.schedules import Schedule


class Timeline:
    def __init__(self, config: RunConfig, steps: int, history: History, stage: int = 0) -> None:
        """`steps` is the length that the run began with. `config` has the first `stage` amendments."""
        course = history.course
        self.total = history.total_steps(steps)
        self.rate = Schedule(config, steps, course).rate
        self.stage_ends = course[stage].at_step if course[stage:] else math.inf
        """The step after this has another config, and so is another attempt's."""
        self._skipped = history.skipped_steps
        self._amendments = {one.at_step: one for one in course}
        lengths = zip(self._amendments, [steps, *(one.steps for one in course)], strict=False)
        self._ends = {self.total, *(step for step, length in lengths if step == length)}

    def skips(self, step: int) -> bool:
        """Whether the run has decided to make no update from this step's batch."""
        return step in self._skipped

    def new_values(self, step: int) -> dict[str, Any] | None:
        """What an amendment has set, if this is the first step under it."""
        return self._amendments[step - 1].values if step - 1 in self._amendments else None

    def is_renewed_at(self, step: int) -> bool:
        """Whether the run goes on from here, even if it had finished early."""
        return step in self._amendments and self._amendments[step].renews

    def is_an_end(self, step: int) -> bool:
        """Whether the run ends here, or did before it was extended."""
        return step in self._ends
