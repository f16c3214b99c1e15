"""What the loop needs from whatever runs it: Ray Train, or plain `torch.distributed`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from elastic.checkpoint.memory.node import Memory
from elastic.checkpoint.offer import Commit, Offer

Phase = Literal[
    "start",
    "reference",
    "restore",
    "step",
    "audit",
    "evaluate",
    "snapshot",
    "wait_for_save",
    "save.begin",
    "save.shard_written",
    "save.shards_gathered",
    "save.committed",
    "copy.begin",
    "copy.sealed",
    "copy.done",
    "delete.uncommitted",
    "delete.done",
    "rollback.decided",
    "rollback.recorded",
]
"""Points that a worker passes. Those under `save.`, `copy.` and `delete.` are passed in the background."""


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended when nothing failed. All up to `step` is durable, unless it was handed over."""

    kind: Literal["finished", "paused", "rolled_back", "corrupted", "handed_over", "amended"]
    step: int
    detail: str = ""


class Host(Protocol):
    """The host has joined the default process group before the loop starts."""

    @property
    def node_id(self) -> str: ...

    @property
    def memories(self) -> Mapping[str, Memory]:
        """The memory that outlives the workers, by node. With none, no copies are made."""

    def offer(self) -> Offer:
        """What to restore. Only rank 0 asks."""

    def wants_pause(self) -> bool:
        """Whether to save and return. Asked every step, so it must not block; one rank's yes is enough."""

    def wants_handover(self) -> bool:
        """As `wants_pause`, when another attempt follows at once and can take the state from memory."""

    def report(self, commit: Commit) -> None:
        """Told of each commit, on the training thread of every rank, in the same order.

        The host decides what to keep.
        """

    def report_slow(self, slowdowns: Mapping[int, float]) -> None:
        """From rank 0: the ranks that stay slow, and how many times as long they take. It must not block."""

    def reached(self, phase: Phase, step: int) -> None:
        """A sign of life, as a phase begins. It must not block."""
