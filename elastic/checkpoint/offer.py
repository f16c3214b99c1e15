"""What an attempt is given to start from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from elastic.checkpoint.manifest import Contents, step_and_attempt
from elastic.errors import CheckpointError

MANIFEST_GONE = "it was committed, and its manifest is now missing"


@dataclass(frozen=True)
class Commit:
    """A checkpoint whose manifest is written."""

    name: str
    step: int
    eval_loss: float | None
    """Finite, or None."""
    ranked: bool = False
    """Whether the score competes for best."""
    rank_key: float | None = None
    eval_metrics: Mapping[str, float | None] = field(default_factory=dict)
    period: int = 0

    @classmethod
    def of(cls, name: str, saved: Contents) -> "Commit":
        return cls(
            name, saved.step, saved.eval_loss, saved.ranked, saved.rank_key, saved.eval_metrics, saved.period
        )


@dataclass(frozen=True)
class Offer:
    checkpoint: str | None = None
    """The name of the one to restore. None for a run that has never had one."""
    older: Sequence[Commit] = ()
    """What to fall back on, oldest first."""
    damaged: Mapping[str, str] = field(default_factory=dict)
    """Those that should be among them but cannot be read, and why."""

    def steps(self, but: Collection[str]) -> list[int]:
        """Of all the checkpoints on offer, but for those named."""
        names = [*(one.name for one in self.older), self.checkpoint or ""]
        return [place[0] for name in names if name not in but and (place := step_and_attempt(name))]


def no_sound_checkpoint(location: str, damaged: Mapping[str, str]) -> CheckpointError:
    causes = "; ".join(f"{name}: {cause}" for name, cause in sorted(damaged.items()))
    return CheckpointError(
        f"{location} has no sound checkpoint, and will not start again from zero: {causes}. "
        "Restore its files from a copy, or choose another name for a new run."
    )
