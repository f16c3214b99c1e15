"""The entries of a run's journal: every decision that must outlive a process."""

import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from elastic.encoding import escape_stray_bytes
from elastic.runs.audits import Mismatch
from elastic.runs.formats import Count, UnixTime

Reason = Literal[
    "start",
    "resume",
    "driver_lost",
    "worker_lost",
    "node_lost",
    "preempted",
    "grow",
    "hang",
    "error",
    "rollback",
    "amend",
    "slow",
    "corruption",
]
"""Why an attempt began."""
Origin = Literal["fork", "import"]


class _Event(BaseModel):
    model_config = ConfigDict(frozen=True)

    time: UnixTime = Field(default_factory=time.time)

    @field_validator("detail", "cause", "source", mode="before", check_fields=False)
    @classmethod
    def _storable(cls, text: object) -> object:
        return escape_stray_bytes(text) if isinstance(text, str) else text


class Worker(BaseModel):
    rank: int
    pid: int
    node_id: str


class AttemptBegan(_Event):
    kind: Literal["attempt_began"] = "attempt_began"
    attempt: Count
    workers: Count
    reason: Reason
    detail: str = ""


class Restored(_Event):
    """The attempt goes on from `step`. What earlier attempts did past that step is no longer the run."""

    kind: Literal["restored"] = "restored"
    attempt: Count
    step: Count
    checkpoint: str | None
    workers: list[Worker]
    saved_step: Count | None = None
    """Set when the state came from memory: the step of `checkpoint`, which is then only the newest."""
    owed_step: Count | None = None
    """The step of a save that was cut short, and that this attempt makes again from memory."""

    @property
    def oldest_step(self) -> int:
        """It stays the same for as long as attempts keep failing in one save."""
        return self.step if self.owed_step is None else self.owed_step

    @property
    def durable_step(self) -> int:
        return self.step if self.saved_step is None else self.saved_step

    @property
    def restored_from(self) -> Literal["memory", "storage"] | None:
        return "memory" if self.saved_step is not None else "storage" if self.checkpoint else None


class AttemptEnded(_Event):
    kind: Literal["attempt_ended"] = "attempt_ended"
    attempt: Count
    detail: str = ""


class SetAside(_Event):
    """A checkpoint was found damaged."""

    kind: Literal["set_aside"] = "set_aside"
    checkpoint: str
    cause: str


class Change(BaseModel):
    before: Any = None
    after: Any = None


class Amendment(BaseModel):
    """What is different from the step after `at_step` on."""

    at_step: Count
    changes: dict[str, Change]
    """By dotted key."""
    steps: Count
    """The run's length from then on."""
    rewarm: Count = 1
    """The steps over which the rate moves to a new schedule."""
    data: Change | None = None
    """The tokens and the position in them, as `PreparedData`, if they or their order change."""
    new_samples: bool = False
    """Training losses from before and after cannot be compared."""
    new_period: bool = False
    """Eval scores from before and after cannot be compared."""
    renews: bool = False
    """The run goes on with fresh patience, even if it had finished early."""
    cause: str = ""
    """Set when the run made it itself."""

    @property
    def values(self) -> dict[str, Any]:
        return {key: change.after for key, change in self.changes.items()}


class Amended(_Event):
    """From `step` on, the run's amendments are `course`. What attempts did past that step is undone."""

    kind: Literal["amended"] = "amended"
    attempt: Count
    step: Count
    course: list[Amendment]
    skip: list[int] = []
    """Steps that make no update. A fork has its parent's."""
    undoes_steps: bool = False
    """Steps had been made past `step`, and will now be made otherwise."""
    proposal: str = ""
    """Lets whoever asked a driver for it see that it is recorded."""


class Extended(_Event):
    """An amendment of the length, as the first release recorded it."""

    kind: Literal["extended"] = "extended"
    at_step: Count
    steps: Count
    rewarm: Count

    @property
    def amendment(self) -> Amendment:
        changes = {"train.steps": Change(after=self.steps)}
        return Amendment(
            at_step=self.at_step, changes=changes, steps=self.steps, rewarm=self.rewarm, renews=True
        )


class Rewound(_Event):
    """What attempts up to `attempt` did past `step` is no longer the run, and `skip` make no update."""

    kind: Literal["rewound"] = "rewound"
    attempt: Count
    step: Count
    skip: list[int] = []
    automatic: bool = False
    cause: str = ""
    mismatch: Mismatch | None = None
    """Set when the cause is a failed audit."""


class Held(_Event):
    """These stay, whatever the retention policy says, until the user asks for them to be deleted."""

    kind: Literal["held"] = "held"
    checkpoints: list[str]
    cause: str


class Discarded(_Event):
    """The user asked for these to be deleted."""

    kind: Literal["discarded"] = "discarded"
    checkpoints: list[str]


class Adopted(_Event):
    """The run begins after `step`, from a checkpoint that was trained elsewhere."""

    kind: Literal["adopted"] = "adopted"
    how: Origin
    source: str
    step: Count


class RunEnded(_Event):
    kind: Literal["run_ended"] = "run_ended"
    state: Literal["finished", "stopped", "failed"]
    step: Count
    detail: str = ""


Event = Annotated[
    AttemptBegan
    | Restored
    | AttemptEnded
    | SetAside
    | Amended
    | Extended
    | Rewound
    | Held
    | Discarded
    | Adopted
    | RunEnded,
    Field(discriminator="kind"),
]
