"""The `tracking` section."""

import re
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from elastic.config.section import Section


class WandbConfig(Section):
    """Weights & Biases. It needs the `wandb` extra. Its key comes from `WANDB_API_KEY` or `wandb login`."""

    project: str = "elastic"
    """The project that the run appears in."""
    entity: str | None = None
    """The team or user. The default is the account's own."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes files, for `wandb sync`. The default follows `WANDB_MODE`."""


class MlflowConfig(Section):
    """MLflow. It needs the `mlflow` extra. Credentials come from MLflow's own environment variables."""

    tracking_uri: str | None = Field(default=None, min_length=1)
    """A server or a database. The default is `MLFLOW_TRACKING_URI`, or else `mlflow.db` in this folder."""
    experiment: str | None = Field(default=None, min_length=1)
    """It is created if need be. The default is `MLFLOW_EXPERIMENT_NAME`, or else `elastic`."""

    @field_validator("tracking_uri")
    @classmethod
    def _holds_no_password(cls, uri: str | None) -> str | None:
        if uri and re.match(r"[\w+]+://[^/@:]*:[^/]*@", uri):
            raise ValueError("a password would be stored with the run; give this URI in MLFLOW_TRACKING_URI")
        return uri


class TrackingConfig(Section):
    """What is measured, and where the run's metrics are mirrored. All of it may change between attempts."""

    tensorboard: bool = True
    """Write event files to `<storage>/<name>/tensorboard`."""
    wandb: WandbConfig | None = None
    """`true`, or its settings."""
    mlflow: MlflowConfig | None = None
    """`true`, or its settings."""
    profile_steps: list[PositiveInt] = Field(default_factory=list)
    """Steps to trace with PyTorch's profiler, into `<storage>/<name>/traces`."""
    profile_ranks: list[NonNegativeInt] = Field(default=[0], min_length=1)
    """The workers that trace them."""
    peak_tflops: PositiveFloat | None = None
    """One worker's peak TFLOP/s, which MFU is a share of. The default is a known GPU's dense 16-bit rate."""

    @field_validator("wandb", "mlflow", mode="before")
    @classmethod
    def _may_be_a_switch(cls, value: object) -> object:
        return ({} if value else None) if isinstance(value, bool) else value
