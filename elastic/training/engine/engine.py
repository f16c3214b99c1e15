"""A model under DeepSpeed."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import deepspeed
import torch
from torch import nn

from elastic.models.weights import allocate_parameters
from elastic.ranks import Ranks
from elastic.tasks.base import Task
from elastic.training.engine import teardown
from elastic.training.engine.accumulation import (
    Accumulator,
    OrderedAccumulator,
    ReplicatedAccumulator,
    ZeroAccumulator,
)
from elastic.training.engine.adapter import Sharded, join_process_group, partition_of, wrap_waits
from elastic.training.engine.graph_hooks import keep_zero_out_of_the_graph
from elastic.training.engine.saved_weights import saving_weights_by_reference
from elastic.training.engine.settings import deepspeed_settings
from elastic.training.engine.shards import empty_shards
from elastic.training.engine.stopwatch import Stopwatch
from elastic.training.setup.model import DTYPES


class Engine:
    """Shards the model and sums its gradients. The weights hold no values until they are filled."""

    def __init__(self, model: nn.Module, task: Task, ranks: Ranks, device: torch.device) -> None:
        config, hidden_size = task.config, getattr(task.model_config, "hidden_size", None)
        join_process_group()
        dtype = DTYPES[config.train.precision]
        # DeepSpeed moves only the parameters of a model that is already sharded.
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)
        parameters = dict(model.named_parameters())
        trainable = [parameter for parameter in parameters.values() if parameter.requires_grad]
        settings = deepspeed_settings(config, sum(p.numel() for p in trainable), hidden_size)
        self.module = _Caller(model, saving_weights_by_reference if config.zero_stage == 3 else nullcontext)
        if config.zero_stage < 3:
            allocate_parameters(model, dtype)
        with empty_shards(model, settings, dtype) if config.zero_stage == 3 else nullcontext():
            teardown.note_model(self.module)
            engine, *_ = deepspeed.initialize(
                model=self.module, optimizer=_NoUpdate(trainable), config=settings
            )
        teardown.note_engine(engine)
        if config.train.exact and config.zero_stage == 3:
            keep_zero_out_of_the_graph(self.module)
        self._partition = partition_of(engine, parameters)
        self.masters = self._partition.masters()
        self.stopwatch = Stopwatch(device)
        wrap_waits(engine, self.stopwatch.leaving_out)
        self.accumulator: Accumulator
        if config.train.exact or (task.skips_parameters and config.zero_stage > 0):
            self.accumulator = OrderedAccumulator(
                self.module, self._partition, trainable, ranks, self.stopwatch
            )
        elif isinstance(self._partition, Sharded):
            self.accumulator = ZeroAccumulator(engine, self._partition, trainable)
        else:
            sent_as = DTYPES[settings["communication_data_type"]]
            self.accumulator = ReplicatedAccumulator(self.module, self._partition, trainable, ranks, sent_as)
        self.frozen = self._partition.frozen()

    def publish(self) -> None:
        """Call after filling the weights."""
        self._partition.publish()


class _Caller(nn.Module):
    """Lets any function of the model be one forward pass, as ZeRO-3's hooks need it to be."""

    def __init__(self, model: nn.Module, context: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self._context = model, context

    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        with self._context():
            return function(self.model)


class _NoUpdate(torch.optim.Optimizer):
    """DeepSpeed hands out nameless flat partitions, so our optimizer runs before this, on named fragments."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass
