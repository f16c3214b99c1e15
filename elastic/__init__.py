"""Elastic training on Ray Train and DeepSpeed: an interrupted run is the same run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from elastic.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    DivergedError,
    ElasticError,
    InputError,
    RunHeldError,
    StorageError,
    TrainingFailedError,
)

if TYPE_CHECKING:
    from elastic.config.load import ConfigSource
    from elastic.reports.status import RunStatus

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "DivergedError",
    "ElasticError",
    "InputError",
    "RunHeldError",
    "StorageError",
    "TrainingFailedError",
    "train",
]


def train(config: ConfigSource, overrides: Sequence[str] = (), *, quiet: bool = False) -> RunStatus:
    """Start the run, or resume it, or find it finished.

    `config` is a path or a mapping, and each override is `dotted.key=value`. The status that comes back is
    `finished` or `stopped`; anything else raises an ElasticError. With `quiet`, only warnings are printed.
    """
    from elastic.cli.train import train_and_follow
    from elastic.config.load import load_config

    return train_and_follow(load_config(config, overrides), quiet=quiet)
