"""The `optimizer` and `schedule` sections."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from elastic.config.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]

_READ_BY = {
    "final_lr": ["linear", "cosine", "wsd", "inverse_sqrt", "WarmupDecayLR", "WarmupCosineLR"],
    "decay": ["wsd", "inverse_sqrt"],
    "decay_rate": ["warmup_linear_decay_exp"],
    "decay_steps": ["warmup_linear_decay_exp"],
}


def _steps_or_ratio(value: object) -> int | float:
    try:
        number = float(str(value))
    except ValueError:
        number = -1.0
    if 0 < number < 1:
        return number
    if number >= 0 and number.is_integer():
        return int(number)
    raise ValueError(f"{value!r} is neither a whole number of steps nor a ratio between 0 and 1")


Span = Annotated[int | float, BeforeValidator(_steps_or_ratio)]


class OptimizerConfig(Section):
    """How a gradient becomes an update."""

    type: Literal["adamw", "adam", "rms_adamw", "adafactor"] = "adamw"
    """`adam` adds the decay to the gradient. `rms_adamw` scales each tensor's update by the tensor's RMS.
    `adafactor` needs ZeRO stage 0."""
    lr: PositiveFloat = 3e-4
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Decay of Adam's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator. The default for `rms_adamw` is 1e-6."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay, applied to tensors of two or more dimensions."""
    decay_vectors: bool = False
    """Apply weight decay to biases and norms too."""
    bias_correction: bool = True
    """Correct Adam's moments for their zero start. The original BERT does not."""
    clip: NonNegativeFloat = 1.0
    """The largest global gradient norm; 0 turns clipping off."""

    @model_validator(mode="before")
    @classmethod
    def _fit_default_eps(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("type") == "rms_adamw":
            return {"eps": 1e-6} | given
        return given


class ScheduleConfig(Section):
    """The learning rate as a function of the step. Its peak is `optimizer.lr`."""

    type: Literal[
        "constant",
        "linear",
        "cosine",
        "wsd",
        "inverse_sqrt",
        "warmup_linear_decay_exp",
        "WarmupLR",
        "WarmupDecayLR",
        "WarmupCosineLR",
    ] = "cosine"
    """The shape after the warm-up. `wsd` is warm-up, stable, decay. The last three are DeepSpeed's."""
    warmup: Span = 0
    """The length of the warm-up: steps, or a ratio of the run such as `0.1`."""
    warmup_shape: Literal["linear", "log"] | None = None
    """The default is `linear`, or `log` for DeepSpeed's schedules."""
    start_lr: NonNegativeFloat = 0.0
    """The rate that the warm-up starts from."""
    final_lr: NonNegativeFloat | None = None
    """The rate that the decay ends at. The default is 0, or DeepSpeed's own for its schedules."""
    decay: Span = 0.1
    """`wsd` and `inverse_sqrt`: the length of the closing linear decay, as steps or a ratio."""
    decay_rate: float = Field(default=0.99, gt=0, le=1)
    """`warmup_linear_decay_exp`: the rate is multiplied by this every `decay_steps`."""
    decay_steps: PositiveInt = 1000
    """`warmup_linear_decay_exp`: see `decay_rate`."""
    expected_steps: PositiveInt | None = None
    """Refuse to start unless `train.epochs` comes to this many steps. A DeepSpeed scheduler's
    `total_num_steps` sets it."""

    @model_validator(mode="after")
    def _has_no_idle_option(self) -> "ScheduleConfig":
        for option, types in _READ_BY.items():
            if getattr(self, option) != type(self).model_fields[option].default and self.type not in types:
                raise ValueError(
                    f"schedule.{option} has no effect on a {self.type} schedule; it is for {', '.join(types)}"
                )
        return self
