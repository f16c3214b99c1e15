"""Telling a rank that stays slow from one that had harder batches, or a bad moment."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from elastic.runs.progress import Straggler
from elastic.runs.recorder import Recorder

SLOW = 4 / 3
"""A rank is slow at a step if it needs this many times as long as the usual rank would."""
STEPS_TO_NAME = 16
_MOST_POINTS, _POINTS_OFF = 24, 3
"""A slow step adds a point, and one at the usual pace takes three off. At none, a rank has recovered."""
_LEAST_WAIT_SECONDS = 1.0
"""Where steps take milliseconds, a passing disturbance lasts for many of them."""
_RECENT = 0.25
_FIGURES_PER_ROW = 8


class StragglerWatch:
    """Fed each step of one attempt."""

    def __init__(self, nodes: Sequence[str]) -> None:
        """`nodes` has each rank's."""
        self._nodes = nodes
        self._points = np.zeros(len(nodes), dtype=np.int64)
        self._slowdown = np.ones(len(nodes))
        self._since = np.zeros(len(nodes), dtype=np.int64)
        self._waited = np.zeros(len(nodes))
        """Seconds that each has held the others up, and that are not yet in its record."""
        self._named = np.zeros(len(nodes), dtype=np.bool_)
        self.stragglers: dict[int, Straggler] = {}
        """By rank, with those that have recovered."""

    @property
    def slowdowns(self) -> dict[int, float]:
        """Of the ranks that are slow now."""
        return {rank: one.slowdown for rank, one in self.stragglers.items() if one.until_step is None}

    def observe(self, step: int, seconds: np.ndarray, tokens: np.ndarray) -> None:
        """Each rank's compute time and tokens."""
        per_token = seconds / tokens
        usual = np.argsort(per_token)[(len(per_token) - 1) // 2]
        ratio = per_token / per_token[usual]
        # A smaller batch may take as long as the usual one, and a larger one as long as its square says.
        # What such a difference could explain counts neither way.
        slow = seconds > SLOW * seconds[usual] * np.maximum(1, tokens / tokens[usual]) ** 2
        beginning = slow & (self._points == 0)
        self._since[beginning], self._slowdown[beginning] = step, ratio[beginning]
        self._slowdown += slow * _RECENT * (ratio - self._slowdown)
        self._points = np.clip(self._points + slow - _POINTS_OFF * (ratio <= SLOW), 0, _MOST_POINTS)
        self._waited[self._points == 0] = 0
        # The step waits once, for the slowest.
        self._waited[seconds.argmax()] += seconds.max() - seconds[~slow].max()
        proven = (self._points >= STEPS_TO_NAME) & (self._waited.sum() >= _LEAST_WAIT_SECONDS)
        for rank in np.flatnonzero(self._named | proven).tolist():
            self._update(rank, step)

    def _update(self, rank: int, step: int) -> None:
        before = self.stragglers.get(rank)
        self._named[rank] = self._points[rank] > 0
        self.stragglers[rank] = Straggler(
            rank=rank,
            node_id=self._nodes[rank],
            slowdown=self._slowdown[rank],
            since_step=self._since[rank],
            until_step=None if self._named[rank] else step,
            seconds_lost=(before.seconds_lost if before else 0) + self._waited[rank],
        )
        self._waited[rank] = 0


class PaceReport:
    """Tells the run's record and the host of the ranks' paces. Only rank 0, which has the recorder, does."""

    def __init__(
        self,
        nodes: Sequence[str],
        recorder: Recorder | None,
        tell_host: Callable[[Mapping[int, float]], None],
    ) -> None:
        self._watch, self._recorder, self._tell_host = StragglerWatch(nodes), recorder, tell_host

    def row(self, step: int, efforts: np.ndarray | None) -> dict[str, Any]:
        """The fields that they add to the step's row. `efforts` has each rank's seconds and tokens."""
        if self._recorder is None or efforts is None or not efforts.all():
            return {}
        watch, (seconds, tokens) = self._watch, efforts.T
        before = watch.slowdowns
        watch.observe(step, seconds, tokens)
        if before or watch.slowdowns:
            self._tell_host(watch.slowdowns)
            self._recorder.stragglers([*watch.stragglers.values()])
        for rank in sorted(before.keys() ^ watch.slowdowns.keys()):
            self._recorder.notice(str(watch.stragglers[rank]), "info" if rank in before else "warning")
        # So that the rows of 512 workers take no more room than those of 8.
        if step % -(-len(seconds) // _FIGURES_PER_ROW):
            return {}
        return {"seconds_per_token": [float(f"{one:.3g}") for one in seconds / tokens]}
