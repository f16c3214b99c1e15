"""How the gradients of a step's micro-batches become one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from elastic.ranks import Ranks
from elastic.training.engine.adapter import Partition, Sharded, skipped_its_step
from elastic.training.engine.exchange import OrderedSum, handover
from elastic.training.engine.stopwatch import Stopwatch

Forward = Callable[[Callable[..., Any]], Tensor]
"""Given what to call the model through, returns a micro-batch's weighted loss."""


class Accumulator(ABC):
    gain = 1.0
    """What `gradients` must be multiplied by to be the sum over the step."""

    def signature(self) -> int:
        """A number below 2**20 that must be the same on every rank, if the step's sum is to be trusted."""
        return 0

    @abstractmethod
    def add(self, forward: Forward, live: int, last: bool) -> None:
        """One pass on every rank. Ranks from `live` up are running fillers."""

    @abstractmethod
    def gradients(self) -> list[Tensor]:
        """Flat and in fp32, lined up with the master weights and on their device. Call it once a step."""

    @abstractmethod
    def finish(self) -> None:
        """Publish the master weights and start a new sum."""

    def discard(self) -> None:
        """Start a new sum after `gradients`, with no update between."""
        self.finish()


class ZeroAccumulator(Accumulator):
    """DeepSpeed's own reduction."""

    def __init__(self, engine: Any, partition: Sharded, parameters: Sequence[nn.Parameter]) -> None:
        self._engine, self._partition = engine, partition
        self.gain = float(dist.get_world_size())
        self._arrivals: list[int] = []
        if dist.get_world_size() > 1:
            for index, parameter in enumerate(parameters):
                parameter.register_post_accumulate_grad_hook(partial(self._note, index))

    def _note(self, index: int, _parameter: Tensor) -> None:
        self._arrivals.append(index)

    def signature(self) -> int:
        # ZeRO fills its buckets as gradients arrive, so ranks that differ would add unlike parameters.
        return hash(tuple(self._arrivals)) % 2**20

    def add(self, forward: Forward, live: int, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(forward(self._engine), scale_wrt_gas=False)
        if not last:
            self._engine.step()

    def gradients(self) -> list[Tensor]:
        return self._partition.gradients()

    def finish(self) -> None:
        self._arrivals.clear()
        self._engine.step()
        if skipped_its_step(self._engine):
            self._partition.publish()
        self._partition.settle()


class _HookedAccumulator(Accumulator):
    """Takes each gradient from its parameter as the backward pass makes it, and sums in fp32."""

    def __init__(self, module: nn.Module, partition: Partition, parameters: Sequence[nn.Parameter]) -> None:
        self._module, self._partition = module, partition
        partition.stop_reducing()
        for index, parameter in enumerate(parameters):
            parameter.register_post_accumulate_grad_hook(partial(self._hook, index))

    def _hook(self, index: int, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None:  # The hook runs even if an autograd function gave none.
            self._take(index, gradient.to_dense().reshape(-1))

    @abstractmethod
    def _take(self, index: int, gradient: Tensor) -> None: ...


class ReplicatedAccumulator(_HookedAccumulator):
    """Stage 0. DeepSpeed would sum in the model's own type there, and copy the gradients to send them."""

    def __init__(
        self,
        module: nn.Module,
        partition: Partition,
        parameters: Sequence[nn.Parameter],
        ranks: Ranks,
        sent_as: torch.dtype,
    ) -> None:
        super().__init__(module, partition, parameters)
        sizes = [parameter.numel() for parameter in parameters]
        self._ranks, self._flat = ranks, torch.empty(sum(sizes), device=ranks.device)
        self._sums, self._sent_as = list(self._flat.split(sizes)), sent_as
        self._begun: set[int] = set()
        """The other sums are still the last step's. Overwriting them saves a pass of zeroing."""

    def add(self, forward: Forward, live: int, last: bool) -> None:
        forward(self._module).backward()

    def _take(self, index: int, gradient: Tensor) -> None:
        (Tensor.add_ if index in self._begun else Tensor.copy_)(self._sums[index], gradient)
        self._begun.add(index)

    def gradients(self) -> list[Tensor]:
        for unused in set(range(len(self._sums))) - self._begun:
            self._sums[unused].zero_()
        if self._ranks.size > 1:
            self._sum_over_ranks()
        return self._sums

    def _sum_over_ranks(self) -> None:
        if self._sent_as == torch.float32:
            dist.all_reduce(self._flat)
            return
        # The mean is sent, since the sum could overflow fp16.
        mean = self._flat.div_(self._ranks.size).to(self._sent_as)
        dist.all_reduce(mean)
        self._flat.copy_(mean).mul_(self._ranks.size)

    def finish(self) -> None:
        self._begun.clear()
        self._partition.publish()


class OrderedAccumulator(_HookedAccumulator):
    """Exact mode. The micro-batches' gradients are added in their order in the step."""

    def __init__(
        self,
        module: nn.Module,
        partition: Partition,
        parameters: Sequence[nn.Parameter],
        ranks: Ranks,
        stopwatch: Stopwatch,
    ) -> None:
        super().__init__(module, partition, parameters)
        masters = partition.masters()
        sizes, all_to_all = (
            [prod(one.shape) for one in masters],
            stopwatch.leaving_out(dist.all_to_all_single),
        )
        self._sum = OrderedSum(sizes, ranks, parameters[0].dtype, all_to_all)
        self._lengths, self._device = [len(master.data) for master in masters], masters[0].data.device
        self._handover = None
        if ranks.size > 1 and not partition.cuts_evenly:
            self._handover = handover(self._sum.shares, masters, ranks)

    def add(self, forward: Forward, live: int, last: bool) -> None:
        self._sum.live = live
        forward(self._module).backward()
        self._sum.flush()

    def _take(self, index: int, gradient: Tensor) -> None:
        self._sum.take(index, gradient)

    def gradients(self) -> list[Tensor]:
        shares = self._sum.shares
        if not self._handover and shares[0].device == self._device:
            return shares
        flat = self._handover() if self._handover else torch.cat(shares)
        return list(flat.to(self._device).split(self._lengths))

    def finish(self) -> None:
        self.discard()
        self._partition.publish()

    def discard(self) -> None:
        self._sum.flat.zero_()
