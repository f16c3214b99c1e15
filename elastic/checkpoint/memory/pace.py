"""How often to copy, so that it takes little from training."""

import math
from collections import deque
from typing import NamedTuple

BUDGET = 0.03
"""The share of training's time that copies may take."""
_FIRST_COPIES = 4
"""These are made at every step. Each slot's first copy also pays for its pages, and so says little."""
_RECENT = 8


class Timing(NamedTuple):
    """Seconds, on the slowest rank."""

    cost: float
    """What a copy took from training."""
    flight: float
    """From the snapshot until every twin was whole."""
    step: float


def steps_between(timing: Timing) -> int:
    """The fewest at which copies keep to the budget, and each has landed before the next begins."""
    return max(1, math.ceil(timing.cost / (BUDGET * timing.step)), math.ceil(timing.flight / timing.step))


class Pace:
    """Every rank gives it the same timings, and so gets the same answers."""

    def __init__(self, every: int | str) -> None:
        self._every = every
        self._timings: deque[Timing] = deque(maxlen=_RECENT)

    def observe(self, timing: Timing) -> None:
        self._timings.append(timing)

    @property
    def every(self) -> int:
        """The steps from one copy to the next."""
        if len(self._timings) < _FIRST_COPIES:
            return 1
        if isinstance(self._every, int):
            return self._every
        # Whatever else runs on a machine only ever adds to a time, so the least is the truest.
        return steps_between(Timing(*map(min, zip(*self._timings, strict=True))))
