"""How far a run has come through its data, as an amendment records it."""

from pydantic import BaseModel


class Shuffle(BaseModel):
    """What is left of an epoch in which the sets were shuffled together, as one of them sees it."""

    epoch: int
    key: int
    size: int
    """How many places the shuffle has."""
    own: tuple[int, int]
    """The range of its values that belong to this set."""
    batch: int | None = None
    """Set when the values are tickets for that many samples each."""
    start: int
    """The first place that had not been used."""
    stride: int
    marks: list[int]
    """How many of the set's values come before each `stride` places from `start` on."""


class SetPosition(BaseModel):
    name: str
    fingerprint: str
    size: int
    """Its samples."""
    order: int | None
    """Selects its order. None for a set that was the only one."""
    drawn: int = 0
    """Samples that it has given, over all its passes."""
    due: int = 0
    """Samples that it has yet to give in this epoch."""
    shuffle: Shuffle | None = None


class Position(BaseModel):
    sizes: list[int]
    """The samples in each training set."""
    step: int = 0
    offset: int = 0
    """How many samples the present mix had given by the end of `step`."""
    epochs: str = "0"
    """The epochs done when the present mix began, as a fraction."""
    sets: list[SetPosition] = []
    """Where each set stood then. Empty while the mix is the one that the run began with."""
    idle: list[SetPosition] = []
    """Sets that have been removed, and would go on from here if they were added again."""
