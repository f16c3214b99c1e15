"""Noticing that training has diverged. It sees only what every rank sees, so all decide alike."""

from dataclasses import dataclass
from statistics import median

from pydantic import BaseModel

from elastic.config.training import GuardConfig

_MIN_HISTORY = 8
_DEVIATIONS = 9
"""Median absolute deviations: about six standard ones."""
_MIN_RISE = 0.1
"""Near a loss of zero, any noise is a large ratio."""


class GuardHistory(BaseModel):
    """Saved with the weights, so that a killed run decides as an undisturbed one does."""

    recent: dict[str, list[float]] = {}
    """Healthy losses by training set, since sets differ in how hard they are."""
    suspect_since: int | None = None
    spikes: int = 0
    skips: int = 0


@dataclass(frozen=True)
class Divergence:
    steps: range
    """The offending steps."""
    cause: str


class Guard:
    def __init__(self, config: GuardConfig, history: GuardHistory) -> None:
        self._config, self.history = config, history

    @property
    def rolls_back(self) -> bool:
        return self._config.max_rollbacks > 0

    def observe(self, step: int, loss: float, updated: bool, source: int | None = None) -> Divergence | None:
        config, history = self._config, self.history
        recent = history.recent.setdefault(_key(source), [])
        if updated and not (self.rolls_back and self.is_spike(loss, source)):
            recent[:] = [*recent, loss][-config.window :]
            history.suspect_since, history.spikes, history.skips = None, 0, 0
            return None
        # A loss is measured before its step's update, so the update before the first bad loss is suspect too.
        history.suspect_since = history.suspect_since or max(1, step - 1)
        steps = range(history.suspect_since, step + 1)
        if updated:
            history.spikes += 1
            if history.spikes >= config.spike_steps:
                return Divergence(steps, f"the loss rose from {median(recent):.4g} to {loss:.4g}")
        else:
            history.skips += 1
            if history.skips >= config.max_skips:
                return Divergence(steps, f"{history.skips} updates in a row had a non-finite gradient")
        return None

    def sound_step(self, step: int) -> int | None:
        """The newest step that a rollback, or a rewind by hand, could need to go back to."""
        if self.history.suspect_since:
            return self.history.suspect_since - 1
        return step - 1 if self.rolls_back else None

    def is_spike(self, loss: float, source: int | None) -> bool:
        recent = self.history.recent.get(_key(source), [])
        if len(recent) < _MIN_HISTORY:
            return False
        usual = median(recent)
        spread = median(abs(one - usual) for one in recent)
        return loss - usual > max(
            abs(usual) * (self._config.spike_ratio - 1), _DEVIATIONS * spread, _MIN_RISE
        )


def _key(source: int | None) -> str:
    return "mixed" if source is None else str(source)
