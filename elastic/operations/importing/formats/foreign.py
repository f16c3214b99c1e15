"""A checkpoint of another trainer, in one form whichever wrote it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from elastic.errors import InputError
from elastic.models.lazy import LazyTensor

Key = int | str
"""How an optimizer's state refers to a parameter: by its name, or only by a number."""
TRAINER_ARGUMENTS = "training_args.bin"


class IncompleteError(InputError):
    """A file is missing or cut short, as when its writer was killed."""


@dataclass(frozen=True)
class Group:
    keys: list[Key]
    settings: Mapping[str, Any]
    """Such as `lr` and `betas`."""


@dataclass(frozen=True)
class LossScale:
    scale: float
    clean_steps: int


@dataclass
class Foreign:
    kind: str
    """What wrote it, as a user would say."""
    weights: dict[str, LazyTensor]
    groups: list[Group]
    state: dict[Key, dict[str, Any]]
    """Each parameter's moments and count of updates. One that never had a gradient has none."""
    location: str = ""
    keeps_order: bool = False
    """Whether `weights` are in the order of the model's parameters."""
    step: int | None = None
    """As a trainer recorded it."""
    counters: dict[str, int] = field(default_factory=dict)
    """Entries such as `step` that a hand-written loop saved, which may count anything."""
    total_steps: int | None = None
    global_batch: int | None = None
    loss_scale: LossScale | None = None
    descriptions: dict[str, Any] = field(default_factory=dict)
    """Files that lie beside the weights, such as `config.json`, each as a dict, by name."""


def number(value: Any) -> float | None:
    """A scalar, whether it was saved as a number or as a tensor."""
    if isinstance(value, LazyTensor):
        return value.whole().item() if value.numel == 1 else None
    return value if type(value) in (int, float) else None


def some(names: Sequence[object], shown: int = 4) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(str, names[:shown])) + more
