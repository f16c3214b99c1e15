"""What an evaluation's score means for the run: a new best, a save, or the end of its patience."""

import math
from bisect import insort
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import BaseModel

from elastic.config.training import CheckpointConfig


class Standing(BaseModel):
    """Saved with the weights."""

    best: float | None = None
    """The last score that `min_improvement` accepted."""
    evals_since_best: int = 0


class Verdict(NamedTuple):
    ranked: bool
    enters_best: bool


class Scoreboard:
    def __init__(
        self, config: CheckpointConfig, standing: Standing, kept: Iterable[float], metric: str | None = None
    ) -> None:
        """`kept` are the scores of the ranked checkpoints that exist. A lower score is always better."""
        self._config, self.standing, self._kept = config, standing, sorted(kept)
        self.metric = metric or "eval loss"

    def judge(self, loss: float) -> Verdict:
        best, standing = self.standing.best, self.standing
        standing.evals_since_best += 1
        if not math.isfinite(loss):
            return Verdict(ranked=False, enters_best=False)
        if best is None or loss < best - abs(best) * self._config.min_improvement:
            standing.best, standing.evals_since_best = loss, 0
        elif loss < best:
            # Lower, but by too little. Ranking it would make it the best all the same.
            return Verdict(ranked=False, enters_best=False)
        enters = sum(kept <= loss for kept in self._kept) < self._config.keep_best
        if enters:
            insort(self._kept, loss)
        return Verdict(ranked=True, enters_best=enters)
