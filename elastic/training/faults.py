"""Faults that strike a worker at a chosen point of the loop, for tests."""

from dataclasses import dataclass
from typing import Literal

from elastic.training.host import Phase


@dataclass(frozen=True)
class Fault:
    """When `rank` reaches `phase` of `step`: SIGKILL it, or have it ask all ranks to save and return."""

    action: Literal["kill", "pause"]
    step: int
    phase: Phase = "step"
    rank: int = 0
