"""The `train`, `eval`, `checkpoint` and `guard` sections."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from elastic.config.section import Section

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?([smh])")


def duration_seconds(text: str) -> float | None:
    """The seconds in `90s`, `10m` or `1.5h`; None for anything else."""
    match = _DURATION.fullmatch(text)
    return float(match[1]) * _SECONDS[match[2]] if match else None


class TrainConfig(Section):
    """The run's length, its batches and its arithmetic."""

    steps: PositiveInt | None = None
    """The length in optimizer steps. Give this or `epochs`."""
    epochs: PositiveFloat | None = None
    """The length in passes over the data: `ceil(epochs * samples / global_batch)` steps."""
    global_batch: PositiveInt = 8
    """Samples in a step, at any number of workers. The default is rounded up to a multiple of
    `micro_batch`."""
    micro_batch: PositiveInt = 1
    """Samples in a forward pass. It must divide `global_batch`."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type of the forward and backward passes. Master weights and optimizer state are always fp32."""
    exact: bool = False
    """Make the weights bit-identical at any number of workers and any ZeRO stage."""
    threads: PositiveInt | None = None
    """CPU threads for each worker. The default is 1 with `exact`, or else its share of the node. A GPU
    worker that offloads its optimizer always takes its share."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    compile: bool = False
    """Run the model's longest stack of blocks through `torch.compile`, at ZeRO stages 0 to 2. Each shape of
    micro-batch, up to 256, is compiled once, into `TORCHINDUCTOR_CACHE_DIR`; on a CPU that needs a C++
    compiler."""

    @property
    def micro_batches(self) -> int:
        return self.global_batch // self.micro_batch

    @model_validator(mode="before")
    @classmethod
    def _fit_default_batch(cls, given: object) -> object:
        if isinstance(given, dict) and "micro_batch" in given and "global_batch" not in given:
            with suppress(ValidationError):  # The field's own check says what is wrong.
                micro = TypeAdapter(PositiveInt).validate_python(given["micro_batch"])
                micro_batches = max(1, math.ceil(cls.model_fields["global_batch"].default / micro))
                return given | {"global_batch": micro * micro_batches}
        return given

    @model_validator(mode="after")
    def _is_consistent(self) -> "TrainConfig":
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give the length as either train.steps or train.epochs")
        if self.global_batch % self.micro_batch:
            raise ValueError(
                f"train.micro_batch ({self.micro_batch}) must divide train.global_batch ({self.global_batch})"
            )
        return self


class EvalConfig(Section):
    """When to measure the eval loss. The last step is always measured."""

    every: PositiveInt | Literal["epoch"] = 500
    """Steps between evaluations, or `epoch`."""
    max_samples: PositiveInt | None = None
    """Score only this many samples of each eval set, spread evenly over it."""
    patience: PositiveInt | None = None
    """Finish early after this many evaluations in a row with no new best."""
    metric: str | None = None
    """Rank checkpoints and count patience by this one of the task's metrics, in place of the eval loss. With
    several eval sets, `SET/NAME` or `SET/loss` takes one set's."""
    mode: Literal["min", "max"] | None = None
    """Whether the lowest or the highest `metric` is best. Give it with `metric`."""
    generations: NonNegativeInt = 0
    """At each evaluation, have the model write its greedy answer to this many eval samples, for the report
    and the trackers."""
    max_new_tokens: PositiveInt = 64
    """The most tokens of each of those answers."""

    @model_validator(mode="after")
    def _has_a_direction(self) -> "EvalConfig":
        if (self.metric is None) != (self.mode is None):
            raise ValueError("give eval.metric and eval.mode (min or max) together, or neither")
        return self

    def rank_key(
        self, losses: Mapping[str, float | None], metrics: Mapping[str, float | None]
    ) -> float | None:
        """The value of `metric`, signed so that lower is better. `losses` are those of the sets."""
        if self.metric is None:
            return None
        value = ({f"{name}/loss": loss for name, loss in losses.items()} | dict(metrics)).get(self.metric)
        return math.nan if value is None else -value if self.mode == "max" else value


class CheckpointConfig(Section):
    """When to save and what to keep. A checkpoint stays while any `keep_` rule wants it."""

    every: PositiveInt | str = "auto"
    """Steps, a duration such as `10m`, `epoch`, or `auto`: an interval from the measured cost of a save and
    the rate of failures."""
    copy_every: PositiveInt | Literal["auto", "never"] = "auto"
    """Steps between copies of the state in memory, which a restart goes on from. `auto` is every step, or as
    often as takes 3% of the time."""
    keep_best: NonNegativeInt = 1
    """Keep this many with the lowest eval loss, or the best `eval.metric`."""
    keep_last: PositiveInt = 2
    """Keep this many of the newest. With 1, a damaged checkpoint may have no fallback."""
    keep_every: PositiveInt | None = None
    """Save and keep every step that is a multiple of this."""
    min_improvement: float = Field(default=0.0, ge=0, lt=1)
    """A new best must beat the last accepted one by this ratio: 0.01 is 1%."""
    verify_restore: bool = True
    """Stop when a restored model does not give the loss recorded at the save. Turn it off to accept a change
    of model code or library on purpose."""

    @field_validator("every", mode="before")
    @classmethod
    def _is_a_cadence(cls, value: object) -> object:
        if isinstance(value, str) and value.isdecimal():
            value = int(value)
        steps = type(value) is int and value > 0
        if steps or value in ("auto", "epoch") or (isinstance(value, str) and duration_seconds(value)):
            return value
        raise ValueError(f"{value!r} is not a number of steps, a duration such as 10m, epoch or auto")


class GuardConfig(Section):
    """Divergence and wrong arithmetic. An update with a non-finite gradient is always skipped."""

    max_rollbacks: NonNegativeInt = 0
    """How many times to rewind to a sound checkpoint and skip the offending batches. 0 turns rollback off."""
    spike_ratio: float = Field(default=1.5, gt=1)
    """A loss is a spike when it is this many times the recent median, and far outside the recent spread."""
    spike_steps: PositiveInt = 3
    """Spikes in a row that count as divergence."""
    window: int = Field(default=50, ge=8)
    """How many recent healthy losses the median is taken over."""
    max_skips: PositiveInt = 20
    """Skipped updates in a row that count as divergence. With no rollback left, the run fails."""
    audit_every: NonNegativeInt | None = None
    """Steps between audits, in which the workers compute one micro-batch each and compare. 0 turns them off.
    The default is 200 with `train.exact`, and otherwise off."""
    audit_tolerance: float | None = Field(default=None, gt=0, lt=1)
    """How far two workers' losses and gradients may differ, as a ratio, where bits cannot be compared. The
    default is 0.001 in fp32 and 0.05 in 16 bits."""
