"""The whole run config."""

from typing import Any

from pydantic import Field

from elastic.config.cluster import ClusterConfig
from elastic.config.data import DataConfig
from elastic.config.model import ModelConfig, TaskConfig
from elastic.config.optimization import OptimizerConfig, ScheduleConfig
from elastic.config.section import Section
from elastic.config.training import CheckpointConfig, EvalConfig, GuardConfig, TrainConfig


class RunConfig(Section):
    """Everything that defines a run."""

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128)
    """The run lives at `<storage>/<name>`."""
    storage: str = "runs"
    """A folder, `s3://...` or `gs://...`."""
    seed: int = Field(0, ge=0)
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
    deepspeed: dict[str, Any] = {}
    """A DeepSpeed config, inline or as the path of a `ds_config.json`."""
    cluster: ClusterConfig = ClusterConfig()

    @property
    def run_location(self) -> str:
        return f"{self.storage.rstrip('/')}/{self.name}"

    @property
    def zero_stage(self) -> int:
        return int(self.deepspeed.get("zero_optimization", {}).get("stage", 0))
