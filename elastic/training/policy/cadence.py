"""When evaluations and saves are due. Time comes in as an argument."""

import math
from collections.abc import Callable, Mapping

from elastic.config.schema import RunConfig
from elastic.config.training import duration_seconds
from elastic.runs.events import Reason
from elastic.runs.journal import History

_UNANNOUNCED: tuple[Reason, ...] = ("driver_lost", "worker_lost", "node_lost", "hang", "error")
_ASSUMED_SECONDS_TO_FAILURE = 600
_FIRST_SAVE_SECONDS = 5
_SHORTEST, _LONGEST = 1, 1800
_WRITES_PER_INTERVAL = 3
"""However little a save costs training, storage is busy with saves for at most a third of the time."""


def save_interval(cost: float, seconds_run: float, failures: int, write: float = 0) -> float:
    """Young's interval, which balances the time spent saving against the work that a failure loses."""
    between_failures = (seconds_run + _ASSUMED_SECONDS_TO_FAILURE) / (failures + 1)
    return min(max(math.sqrt(2 * cost * between_failures), _WRITES_PER_INTERVAL * write, _SHORTEST), _LONGEST)


class Cadence:
    def __init__(
        self, config: RunConfig, ends_epoch: Callable[[int], bool], history: History, now: float
    ) -> None:
        self._config, self._ends_epoch = config, ends_epoch
        self._failures = history.count_attempts(*_UNANNOUNCED) - history.count_spared(*_UNANNOUNCED)
        """Those that the copies in memory did not make good, and so those that saves are for."""
        self._first_began = history.first_began or now
        self._last_save = now
        self._cost: float | None = None
        self._write = 0.0

    def evaluates(self, step: int) -> bool:
        return self._falls_on(self._config.eval.every, step)

    def saves(self, step: int) -> bool:
        checkpoint = self._config.checkpoint
        return self._falls_on(checkpoint.every, step) or self._falls_on(checkpoint.keep_every, step)

    def time_to_save(self, now: float) -> bool:
        every = self._config.checkpoint.every
        if every != "auto":
            interval = duration_seconds(str(every)) or math.inf
        elif self._cost is None:
            interval = _FIRST_SAVE_SECONDS
        else:
            interval = save_interval(
                self._cost, max(0.0, now - self._first_began), self._failures, self._write
            )
        return now - self._last_save >= interval

    def save_began(self, now: float) -> None:
        self._last_save = now

    def save_cost(self, seconds: float, write: float = 0) -> None:
        """What a save took from training, and how long it was in flight."""
        self._write = write
        self._cost = seconds if self._cost is None else (self._cost + seconds) / 2

    def clock(self) -> dict[str, float]:
        """What an attempt that is restored from memory must know, or frequent restarts would never save."""
        cost = {} if self._cost is None else {"cost": self._cost}
        return {"last_save": self._last_save, "write": self._write, **cost}

    def set_clock(self, clock: Mapping[str, float]) -> None:
        self._last_save, self._write, self._cost = clock["last_save"], clock["write"], clock.get("cost")

    def _falls_on(self, every: int | str | None, step: int) -> bool:
        return step % every == 0 if isinstance(every, int) else every == "epoch" and self._ends_epoch(step)
