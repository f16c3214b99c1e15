"""The whole run config."""

import re
from typing import Any

from pydantic import Field, field_validator, model_validator

from elastic.config.cluster import ClusterConfig
from elastic.config.data import DataConfig
from elastic.config.model import ModelConfig, TaskConfig
from elastic.config.optimization import OptimizerConfig, ScheduleConfig
from elastic.config.section import Section
from elastic.config.tracking import TrackingConfig
from elastic.config.training import CheckpointConfig, EvalConfig, GuardConfig, TrainConfig
from elastic.errors import ConfigError

_AUDIT_EVERY = 200
"""An audit costs a pass or two, which is then about 1% of a run with only one pass in a step."""


class RunConfig(Section):
    """Everything that defines a run."""

    name: str
    """The run lives at `<storage>/<name>`."""
    storage: str = Field(default="runs", min_length=1)
    """A folder, `s3://...` or `gs://...`."""
    seed: int = Field(default=0, ge=0)
    """Decides the initial weights, the order of the data, masks and dropout."""
    task: TaskConfig = TaskConfig()
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    guard: GuardConfig = GuardConfig()
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    """A DeepSpeed config, inline or as the path of a `ds_config.json`."""
    cluster: ClusterConfig = ClusterConfig()
    tracking: TrackingConfig = TrackingConfig()

    @field_validator("name", mode="before")
    @classmethod
    def _is_one_folder_name(cls, name: object) -> object:
        name = str(name) if type(name) is int else name
        if isinstance(name, str) and not re.fullmatch(r"[^\W_][\w.-]{0,127}", name):
            raise ValueError(
                f"{name!r} cannot name a folder; use up to 128 letters, digits, '.', '_' and '-', "
                "starting with a letter or a digit"
            )
        return name

    @field_validator("storage")
    @classmethod
    def _is_not_a_windows_path(cls, storage: str) -> str:
        if re.match(r"[A-Za-z]:[\\/]|\\\\", storage):
            raise ValueError(f"{storage} is a Windows path; give a folder on the machines that train")
        return storage if "://" in storage else storage.replace("\\", "/")

    @model_validator(mode="after")
    def _optimizer_suits_the_stage(self) -> "RunConfig":
        if self.optimizer.type == "adafactor" and self.zero_stage > 0:
            raise ValueError(
                f"optimizer.type adafactor would be wrong at ZeRO stage {self.zero_stage}: "
                "it factors each matrix by rows and columns, and ZeRO gives it flat partitions. "
                "Use stage 0, or rms_adamw"
            )
        return self

    def check_compile(self) -> None:
        """Not a validator: a run's first config is also read with the ZeRO stage of a later attempt."""
        if self.train.compile and self.zero_stage == 3:
            raise ConfigError(
                "train.compile cannot resume exactly at ZeRO stage 3, whose hooks cut the compiled graph "
                "differently from one attempt to the next; use stage 0 to 2"
            )

    def as_given(self) -> dict[str, Any]:
        """Plain values that load as this config. A default that depends on the model stays a default."""
        open_keys = {"seq_len"} - self.data.model_fields_set
        return self.model_dump(mode="json", exclude={"data": open_keys})

    @property
    def run_location(self) -> str:
        # A URI's options, such as ?region=..., stay at its end.
        path, mark, options = self.storage.partition("?") if "://" in self.storage else (self.storage, "", "")
        return f"{path.rstrip('/')}/{self.name}{mark}{options}"

    @property
    def audit_every(self) -> int:
        """0 if there are no audits."""
        if self.guard.audit_every is not None:
            return self.guard.audit_every
        return _AUDIT_EVERY if self.train.exact else 0

    @property
    def zero_stage(self) -> int:
        return int(self.deepspeed.get("zero_optimization", {}).get("stage", 0))
