"""What each restart cost and where a run's time went, without reading its many rows of metrics."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from elastic.runs.events import AttemptBegan, AttemptEnded, Reason, Restored, RunEnded
from elastic.runs.history import History
from elastic.runs.progress import Progress, Straggler


class AttemptStatus(BaseModel):
    attempt: int
    workers: int
    start_step: int
    """The step it restored, or would have."""
    restored_from: Literal["memory", "storage"] | None = None
    """None if it began the run, or ended before it had restored."""
    end_step: int
    reason: Reason
    """Why it began."""
    detail: str
    """More on why it began."""
    outcome: str
    """How it ended, where the driver lived to say."""
    began: float
    ended: float | None
    steps_lost: int
    """What this restart cost: steps that the attempt before had done past `start_step`."""
    seconds_lost: float
    """From the last step of the attempt before to this one's first, and the time of the lost steps."""
    stragglers: list[Straggler] = []
    """Its ranks that stayed slow."""


class TimeSpent(BaseModel):
    """Seconds from the first attempt on, less those for which the run had ended."""

    training: float = 0.0
    """Steps that are still the run."""
    evaluating: float = 0.0
    saving: float = 0.0
    """Only while it held training up."""
    lost: float = 0.0
    """Steps that were undone or done again, at their attempt's mean step time, and waits for stragglers."""
    starting: float = 0.0
    """From the beginning of the first attempt to its first step."""
    recovering: float = 0.0
    """Between one attempt's last step and the next one's first."""
    other: float = 0.0

    @property
    def total(self) -> float:
        return sum(self.model_dump().values())


@dataclass
class _Life:
    """All that is recorded of one attempt."""

    began: AttemptBegan
    progress: Progress | None = None
    restored: Restored | None = None
    workers: int = 0
    """How many restored. Their list, like the notices of `progress`, is not kept."""
    ended: AttemptEnded | None = None
    run_ended: RunEnded | None = None
    """If the run ended before the next attempt."""
    live: bool = False
    """It is the last, and its driver is at work."""

    @property
    def last_seen(self) -> float:
        signs = (self.began, self.restored, self.progress, self.ended, self.run_ended)
        return max(time.time() if self.live else 0, *(sign.time for sign in signs if sign))

    @property
    def first_step_began(self) -> float:
        return (self.progress and self.progress.training_began) or self.last_seen

    @property
    def last_step_ended(self) -> float:
        return (self.progress and self.progress.last_step_ended) or self.last_seen

    @property
    def step_time(self) -> float:
        own = self.progress
        return own.step_seconds / (own.step - own.start_step) if own and own.step > own.start_step else 0.0


class Ledger:
    """The few figures of each attempt that its cost is worked out from."""

    def __init__(self) -> None:
        self._history = History()
        self._lives: dict[int, _Life] = {}

    def add_events(self, history: History) -> None:
        """Only those that it has not seen are read."""
        lives = self._lives
        for event in history.since(self._history):
            match event:
                case AttemptBegan(attempt=number):
                    lives[number] = _Life(event)
                case Restored(attempt=number) if number in lives:
                    lives[number].restored = event.model_copy(update={"workers": []})
                    lives[number].workers = len(event.workers)
                case AttemptEnded(attempt=number) if number in lives:
                    lives[number].ended = lives[number].ended or event
                case RunEnded() if lives:
                    last = lives[max(lives)]
                    last.run_ended = last.run_ended or event
        self._history = history

    def add_progress(self, progress: Iterable[Progress]) -> None:
        for one in progress:
            if one.attempt in self._lives:
                self._lives[one.attempt].progress = one

    def restore_times(self) -> dict[int, float]:
        return {number: life.restored.time for number, life in self._lives.items() if life.restored}

    def account(self, durable_step: int, running: bool) -> tuple[list[AttemptStatus], TimeSpent]:
        lives = [*self._lives.values()]
        for life in lives:
            life.live = running and life is lives[-1] and not life.run_ended
        attempts: list[AttemptStatus] = []
        spent = TimeSpent()
        for before, life in zip([None, *lives], lives, strict=False):
            began, horizon = life.began, self._history.horizon(life.began.attempt)
            start_step = life.restored.step if life.restored else self._would_restore(life, durable_step)
            # The clock stops while the run has ended.
            since = before.last_step_ended if before and not before.run_ended else began.time
            idle = max(0.0, life.first_step_began - since)
            steps_lost, seconds_lost = 0, 0.0
            if before:
                # Progress is a moment old when a worker is killed, so a checkpoint may be ahead of it.
                attempts[-1].end_step = max(attempts[-1].end_step, start_step)
                steps_lost = attempts[-1].end_step - start_step
                seconds_lost = idle + steps_lost * before.step_time
                spent.recovering += idle
            else:
                spent.starting += idle
            _add_training(spent, life, horizon)
            if life.run_ended or life is lives[-1]:
                _add_aftermath(spent, life)
            attempts.append(
                AttemptStatus(
                    attempt=began.attempt,
                    workers=life.workers or began.workers,
                    start_step=start_step,
                    restored_from=life.restored.restored_from if life.restored else None,
                    end_step=life.progress.step if life.progress else start_step,
                    reason=began.reason,
                    detail=began.detail,
                    outcome=life.ended.detail if life.ended else "",
                    began=began.time,
                    ended=life.ended.time if life.ended else None if life.live else life.last_seen,
                    steps_lost=steps_lost,
                    seconds_lost=seconds_lost,
                    stragglers=life.progress.stragglers if life.progress else [],
                )
            )
        return attempts, spent

    def _would_restore(self, life: _Life, durable_step: int) -> int:
        """What the next attempt to restore went on from, which may be a copy past the newest checkpoint."""
        horizon = self._history.horizon(life.began.attempt)
        followed = life.began.attempt < self._history.last_restored
        return int(horizon if followed else min(durable_step, horizon))


def _add_training(spent: TimeSpent, life: _Life, horizon: float) -> None:
    """From the beginning of its first step to the end of its last."""
    if own := life.progress:
        undone = life.step_time * max(0, own.step - max(own.start_step, horizon))
        waited = min(sum(one.seconds_lost for one in own.stragglers), own.step_seconds)
        lost = undone + (waited * (1 - undone / own.step_seconds) if waited else 0)
        spent.lost += lost
        spent.training += max(0.0, own.step_seconds - lost)
        spent.evaluating += own.eval_seconds
        spent.saving += own.save_seconds
        measured = own.step_seconds + own.eval_seconds + own.save_seconds
        spent.other += max(0.0, life.last_step_ended - life.first_step_began - measured)


def _add_aftermath(spent: TimeSpent, life: _Life) -> None:
    """After its last step, where no next attempt takes that time as its cost."""
    seconds = max(0.0, life.last_seen - life.last_step_ended)
    if life.live and life.ended:
        spent.recovering += seconds
    else:
        spent.other += seconds
