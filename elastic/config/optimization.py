"""The `optimizer` and `schedule` sections."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from elastic.config.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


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
    """Added to Adam's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay, applied to tensors of two or more dimensions."""
    decay_vectors: bool = False
    """Apply weight decay to biases and norms too."""
    bias_correction: bool = True
    """Correct Adam's moments for their zero start. The original BERT does not."""
    clip: NonNegativeFloat = 1.0
    """The largest global gradient norm; 0 turns clipping off."""


class ScheduleConfig(Section):
    """The learning rate as a function of the step."""

    type: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """The shape after the warm-up."""
    warmup: NonNegativeInt = 0
    """Steps of warm-up."""
