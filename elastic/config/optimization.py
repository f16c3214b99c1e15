"""The `optimizer` and `schedule` sections."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from elastic.config.section import Section
from elastic.config.validation import nearest

Beta = Annotated[float, Field(ge=0, lt=1)]
BUILT_IN_OPTIMIZERS = ("adamw", "adam", "rms_adamw", "adafactor", "muon")

READ_BY = {
    "final_lr": ["linear", "cosine", "wsd", "inverse_sqrt", "WarmupDecayLR", "WarmupCosineLR"],
    "decay": ["wsd", "inverse_sqrt"],
    "decay_rate": ["warmup_linear_decay_exp"],
    "decay_steps": ["warmup_linear_decay_exp"],
}
"""The schedules that each option has an effect on."""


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


class GroupConfig(Section):
    """Parameters with a rate or a decay of their own. Each belongs to the first group that matches it."""

    match: list[str] = Field(min_length=1)
    """Names of parameters or of modules, in which `*` stands for any text."""
    lr: NonNegativeFloat | None = None
    """Their peak rate. The schedule scales it as it scales `optimizer.lr`."""
    weight_decay: NonNegativeFloat | None = None
    """Their weight decay, whatever their shape."""
    muon: bool | None = None
    """With `type: muon`: whether Muon updates them, or AdamW."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """With your own class: arguments that replace those of `optimizer.options`."""

    @field_validator("match", mode="before")
    @classmethod
    def _may_be_one(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given


class MuonConfig(Section):
    """For `type: muon`. The parameters that it leaves to AdamW follow the keys above."""

    lr: PositiveFloat | None = None
    """The peak rate of Muon's matrices. The default is `optimizer.lr`."""
    momentum: Beta = 0.95
    """Decay of the gradient's moving average."""
    nesterov: bool = True
    """Use Nesterov's form of momentum."""
    ns_steps: PositiveInt = 5
    """Newton-Schulz iterations for each matrix."""
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """How a matrix's shape scales its rate. The first suits AdamW's rates; the second wants about 0.02."""
    precision: Literal["bf16", "fp32"] | None = None
    """The type of the iterations. The default is `fp32` if `train.precision` is, and otherwise `bf16`."""


class OptimizerConfig(Section):
    """How a gradient becomes an update."""

    type: str = "adamw"
    """`adamw`, `adam`, `rms_adamw`, `adafactor`, `muon`, or your own class as `package.module:Class`. See
    [optimizers](optimizers.md)."""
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
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """With your own class: its arguments, other than `lr` and `weight_decay`."""
    groups: list[GroupConfig] = Field(default_factory=list)
    """Rates and decays by parameter name."""
    muon: MuonConfig = MuonConfig()
    """Muon's own settings."""

    @property
    def is_a_class(self) -> bool:
        return self.type not in BUILT_IN_OPTIMIZERS

    @field_validator("type")
    @classmethod
    def _is_built_in_or_an_import_path(cls, name: str) -> str:
        module, _, member = name.rpartition(":" if ":" in name else ".")
        if module and member:
            return f"{module}:{member}"
        if name in BUILT_IN_OPTIMIZERS:
            return name
        near = nearest(name, BUILT_IN_OPTIMIZERS)
        others = f"use {', '.join(BUILT_IN_OPTIMIZERS)}, or a class such as torch.optim:SGD"
        raise ValueError(f"there is no optimizer {name!r:.80}; {f'did you mean {near}?' if near else others}")

    @model_validator(mode="after")
    def _has_no_idle_option(self) -> "OptimizerConfig":
        parts: dict[str, OptimizerConfig | GroupConfig] = {"optimizer": self}
        parts |= {f"optimizer.groups.{number}": one for number, one in enumerate(self.groups)}
        for key, part in parts.items():
            if part.options and not self.is_a_class:
                raise ValueError(
                    f"{key}.options is for a class of your own, and has no effect on {self.type}"
                )
            if part.muon not in (None, MuonConfig()) and self.type != "muon":
                raise ValueError(f"{key}.muon has no effect on {self.type}; set optimizer.type to muon")
            for option in {"lr", "weight_decay"} & part.options.keys():
                raise ValueError(f"{key}.options.{option}: give it as {key}.{option}")
        for option in ("betas", "eps", "bias_correction") if self.is_a_class else ():
            if getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(
                    f"optimizer.{option} is for the built-in optimizers; give the arguments of {self.type} "
                    "in optimizer.options"
                )
        return self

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
        for option, types in READ_BY.items():
            if getattr(self, option) != type(self).model_fields[option].default and self.type not in types:
                raise ValueError(
                    f"schedule.{option} has no effect on a {self.type} schedule; it is for {', '.join(types)}"
                )
        return self
