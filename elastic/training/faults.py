"""The one vocabulary of faults, for tests, `elastic drill` and the benchmarks."""

from dataclasses import dataclass
from typing import Literal

from elastic.training.host import Phase

Kind = Literal[
    "kill_worker",
    "kill_node",
    "drain",
    "freeze",
    "add_node",
    "kill_driver",
    "corrupt",
    "partition",
    "stop",
    "kill_two",
    "kill_in_recovery",
    "kill_in_copy",
    "kill_two_nodes",
    "slow_worker",
    "wrong_arithmetic",
    "amend",
]
DEFECTS: tuple[Kind, ...] = ("slow_worker", "wrong_arithmetic")
"""These last from their step on, and nothing tells the run of them."""
_SHORT_NAMES: dict[str, Kind] = {"kill": "kill_worker", "pause": "stop"}


@dataclass(frozen=True)
class Fault:
    """Strikes as `rank` reaches `phase` of `step`.

    With no cluster there are the defects, `kill` for a SIGKILL, and `pause` to have all save and return.
    """

    action: Kind | Literal["kill", "pause"]
    step: int
    phase: Phase = "step"
    rank: int = 0
    """In a drill: whose process or node, modulo the number of workers."""
    slowdown: float = 10
    """How many times as long a slow worker takes."""

    @property
    def kind(self) -> Kind:
        """The action, by its full name."""
        return _SHORT_NAMES.get(self.action, self.action)  # type: ignore[arg-type]
