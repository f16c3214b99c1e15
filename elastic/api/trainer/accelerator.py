"""What a trainer finds in place of Accelerate while the loop runs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate import DistributedType

from elastic.errors import ConfigError

T = TypeVar("T")


class FixedAccelerator:
    """It shows the number of devices that the batch was sized for, however many workers there are now.

    It also stands in for the `distributed_state` of the arguments.
    """

    distributed_type = DistributedType.NO
    parallelism_config = None

    def __init__(self, devices: int) -> None:
        self.num_processes = devices
        self.process_index = self.local_process_index = 0
        self.device = torch.device("cpu")

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.local_process_index == 0

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For work on one micro-batch that is not a device's share of anything."""
        devices, self.num_processes = self.num_processes, 1
        try:
            yield
        finally:
            self.num_processes = devices

    def prepare(self, loader: T) -> T:
        return loader

    def unwrap_model(self, model: T, *_: Any, **__: Any) -> T:
        return model

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def gather(self, values: T, *_: Any, **__: Any) -> T:
        if self.num_processes > 1:
            raise ConfigError(
                "the script gathers values across devices, but which micro-batches run side by side changes "
                "with the number of workers. Compute the loss from one micro-batch, or write a task with "
                "`whole_step` for `elastic train`"
            )
        return values

    gather_for_metrics = reduce = pad_across_processes = gather

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"accelerator.{name} is not there in a worker of elastic.Trainer")
