"""How the gradients of a step's micro-batches become one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from elastic.checkpoint.pieces import Piece
from elastic.ranks import Ranks
from elastic.training.engine.adapter import Partition, skipped_its_step

Forward = Callable[[Callable[..., Any]], Tensor]
"""Given what to call the model through, returns a micro-batch's weighted loss."""

_BUCKET_ELEMENTS = 1 << 22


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
        """In fp32, lined up with the master weights."""

    @abstractmethod
    def finish(self) -> None:
        """Publish the master weights and start a new sum."""


class ZeroAccumulator(Accumulator):
    """DeepSpeed's own reduction."""

    def __init__(self, engine: Any, partition: Partition, parameters: Sequence[nn.Parameter]) -> None:
        self._engine, self._partition = engine, partition
        self.gain = float(dist.get_world_size())
        self._arrivals: list[int] = []
        if engine.zero_optimization_stage() > 0 and dist.get_world_size() > 1:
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

    def __init__(
        self, module: nn.Module, partition: Partition, parameters: Sequence[nn.Parameter], ranks: Ranks
    ) -> None:
        self._module, self._partition, self._ranks = module, partition, ranks
        self._masters = partition.masters()
        self._like = parameters[0]
        self._device = torch.device("cuda") if dist.get_backend() == "nccl" else torch.device("cpu")
        sizes = [len(master.data) for master in self._masters]
        self._flat = torch.zeros(sum(sizes), device=self._device)
        self._sums = list(self._flat.split(sizes))
        partition.stop_reducing()
        for index, parameter in enumerate(parameters):
            parameter.register_post_accumulate_grad_hook(partial(self._hook, index))

    def _hook(self, index: int, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        self._take(index, gradient.to_dense().reshape(-1))

    @abstractmethod
    def _take(self, index: int, gradient: Tensor) -> None: ...

    def gradients(self) -> list[Tensor]:
        if self._masters[0].replicated and self._ranks.size > 1:
            dist.all_reduce(self._flat)
        return self._sums

    def finish(self) -> None:
        self._flat.zero_()
        self._partition.publish()


class ReplicatedAccumulator(_HookedAccumulator):
    """Stage 0 in 16 bits, where DeepSpeed would sum in 16 bits too."""

    def add(self, forward: Forward, live: int, last: bool) -> None:
        forward(self._module).backward()

    def _take(self, index: int, gradient: Tensor) -> None:
        self._sums[index] += gradient


class OrderedAccumulator(_HookedAccumulator):
    """Exact mode. Each element's owner adds the micro-batches' gradients in their order in the step.

    Ranks send each other unsummed gradients, so the additions are those of a single worker at any size.
    At stage 0 each rank sums an even share and holds zeros elsewhere, which makes the last all-reduce exact.
    """

    def __init__(
        self, module: nn.Module, partition: Partition, parameters: Sequence[nn.Parameter], ranks: Ranks
    ) -> None:
        super().__init__(module, partition, parameters, ranks)
        shares = [master.share(ranks) for master in self._masters]
        self._owners = ranks.gather([(share.start, share.stop) for share in shares])
        self._owned = [
            total[share.start - master.start : share.stop - master.start]
            for total, share, master in zip(self._sums, shares, self._masters, strict=True)
        ]
        self._buckets = _buckets(self._masters)
        self._ready: dict[int, Tensor] = {}
        self._sent = self._live = 0

    def add(self, forward: Forward, live: int, last: bool) -> None:
        self._sent, self._live = 0, live
        forward(self._module).backward()
        while self._sent < len(self._buckets):
            self._exchange_next()

    def _take(self, index: int, gradient: Tensor) -> None:
        if self._ranks.size == 1:
            self._owned[index] += gradient
            return
        self._ready[index] = gradient
        while self._sent < len(self._buckets) and all(i in self._ready for i in self._buckets[self._sent]):
            self._exchange_next()

    def _exchange_next(self) -> None:
        bucket, ranks = self._buckets[self._sent], self._ranks
        self._sent += 1
        if ranks.size == 1:
            return
        gradients = [self._ready.pop(i) if i in self._ready else self._zeros(i) for i in bucket]
        parts = [
            [g[slice(*owned[i])] for i, g in zip(bucket, gradients, strict=True)] for owned in self._owners
        ]
        sizes = [len(self._owned[i]) for i in bucket]
        # Nothing is sent by a filler, or by a rank to itself.
        sends = [ranks.rank < self._live and peer != ranks.rank for peer in range(ranks.size)]
        send_sizes = [sum(map(len, parts[peer])) * sends[peer] for peer in range(ranks.size)]
        receive_sizes = [
            sum(sizes) * (peer < self._live and peer != ranks.rank) for peer in range(ranks.size)
        ]
        outgoing = [part for peer in range(ranks.size) if sends[peer] for part in parts[peer]]
        incoming = gradients[0].new_empty(sum(receive_sizes))
        dist.all_to_all_single(incoming, torch.cat([incoming[:0], *outgoing]), receive_sizes, send_sizes)
        for peer, received in enumerate(incoming.split(receive_sizes)[: self._live]):
            for i, part in zip(
                bucket, parts[peer] if peer == ranks.rank else received.split(sizes), strict=True
            ):
                self._owned[i] += part

    def _zeros(self, index: int) -> Tensor:
        """The gradient of a parameter that the micro-batch did not use."""
        return torch.zeros(self._masters[index].shape, dtype=self._like.dtype, device=self._device).view(-1)


def _buckets(masters: Sequence[Piece]) -> list[list[int]]:
    """Parameters in about the order that their gradients come, grouped to make few exchanges."""
    buckets: list[list[int]] = [[]]
    size = 0
    for index in reversed(range(len(masters))):
        if size >= _BUCKET_ELEMENTS:
            buckets.append([])
            size = 0
        buckets[-1].append(index)
        size += torch.Size(masters[index].shape).numel()
    return buckets
