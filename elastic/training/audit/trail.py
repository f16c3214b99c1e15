"""When audits are due, and which checkpoint they have vouched for. Every rank decides alike."""

from collections.abc import Collection
from dataclasses import dataclass

from pydantic import BaseModel

from elastic.runs.audits import KnownAnswer
from elastic.runs.events import Rewound
from elastic.runs.formats import Count
from elastic.runs.history import History
from elastic.training.run_state import RunState

_PART = "audits"


class AuditHistory(BaseModel):
    """Saved with the weights."""

    audited: Count = 0
    """The last step whose passes were found right."""
    repeated: Count = 0
    """The last step that was audited whole."""
    closed: Count = 0
    """The last step after whose update the workers were found right."""
    saved: Count = 0
    """The step of the newest checkpoint."""
    clean: Count = 0
    """That of the newest one which no worker that has erred ever since can have touched."""
    newest_answer: KnownAnswer | None = None
    """For the step after `saved`."""
    clean_answer: KnownAnswer | None = None
    """For the step after `clean`. Only rank 0 has these two."""


@dataclass
class Trail:
    every: int
    """0 while audits are off."""
    history: AuditHistory
    known_answer: KnownAnswer | None = None
    """From the mismatch that last sent the run back."""
    _is_owed: bool = False

    @classmethod
    def resume(
        cls, every: int, run_state: RunState, checkpoints: Collection[int], journal: History
    ) -> "Trail":
        """`checkpoints` are the steps of those that the run has or owes, up to where the attempt begins."""
        stored, newest = run_state.restored.get(_PART), max(checkpoints, default=0)
        history = AuditHistory.model_validate(stored or {"saved": newest, "clean": newest})
        if history.clean and history.clean not in checkpoints:
            history.clean = newest  # It was deleted, after an audit had vouched for a later one.
        history.clean = max(history.clean, journal.first_step - 1)
        trail = cls(every, history, _is_owed=not stored)
        rewound = journal.last(Rewound)
        if rewound and rewound.mismatch and history.audited <= rewound.step <= newest:
            history.clean = max(history.clean, rewound.step)
            trail.known_answer, trail._is_owed = rewound.mismatch.known_answer, True
            history.newest_answer = history.clean_answer = trail.known_answer
        run_state.add(_PART, trail._dump)
        return trail

    @property
    def clean_step(self) -> int | None:
        return self.history.clean if self.every else None

    def is_due(self, step: int) -> bool:
        """A restart alone brings no audit forward, so that it stays quick."""
        return self._is_owed or step // self.every > self.history.audited // self.every

    def follows_a_save(self, step: int) -> bool:
        return step == self.history.saved + 1

    def passed(self, step: int) -> None:
        """All workers computed this step rightly, so none had begun to err before it."""
        self.history.audited, self._is_owed = step, False
        self._vouch()

    def closed(self, step: int) -> None:
        self.history.closed = step
        self._vouch()

    def saving(self, step: int) -> None:
        self.history.saved, self.history.newest_answer = step, None
        if self.history.closed == step:
            self._vouch()

    def _dump(self) -> dict[str, object] | None:
        return self.history.model_dump() if self.every else None

    def _vouch(self) -> None:
        history = self.history
        history.clean, history.clean_answer = history.saved, history.newest_answer
