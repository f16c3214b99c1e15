"""Small collectives, by which ranks agree."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from elastic.errors import ElasticError

T = TypeVar("T")
COLLECTIVE_TIMEOUT = timedelta(days=1)
"""The driver judges hangs, and can say whose they are. A collective's own timeout can do neither."""


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU is queued from pinned memory, since one from other memory may wait for the GPU."""
    if values.is_cpu and device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


class Ranks:
    """A process group, or a process on its own. One thread at a time may use it."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1
        self.device = torch.device("cuda" if group and dist.get_backend(group) == "nccl" else "cpu")
        """Where its collectives run."""

    @classmethod
    def everyone(cls, *, private: bool = False) -> "Ranks":
        """All workers. A `private` group's collectives run on the CPU, beside the training thread's."""
        if private and dist.get_world_size() > 1:
            return cls(dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT))
        return cls() if private else cls(dist.group.WORLD)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """On the device that `values` are on. They may be overwritten."""
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Tensor) -> Tensor:
        return self._reduce(values, dist.ReduceOp.MAX)

    def tally(self, parts: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """Each part's sum over the ranks, in float64, for one collective and one wait for the device."""
        flat = torch.cat([to_device(part.double().flatten(), self.device) for part in parts.values()])
        sums = self.sum(flat).cpu().split([part.numel() for part in parts.values()])
        return {name: one.numpy().reshape(parts[name].shape) for name, one in zip(parts, sums, strict=True)}

    def exchange(self, outgoing: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """Send row `r` of a matrix to rank `r`. Returns each rank's row for this one, given their widths."""
        if self.size == 1:
            return [outgoing[0]]
        flat, sent = outgoing.view(-1).to(self.device), [outgoing.shape[1]] * self.size
        incoming = flat.new_empty(sum(widths))
        dist.all_to_all_single(incoming, flat, list(widths), sent, group=self._group)
        return list(incoming.to(outgoing.device).split(list(widths)))

    def transfer(
        self, outgoing: Mapping[int, Sequence[Tensor]], incoming: Mapping[int, Sequence[Tensor]]
    ) -> None:
        """Send tensors to some ranks, and fill others from some. Both ends list them in one order."""
        assert self._group is not None
        posted = [
            post([tensor], rank, tag)
            for post, by_rank in ((self._group.recv, incoming), (self._group.send, outgoing))
            for rank, tensors in by_rank.items()
            for tag, tensor in enumerate(tensors)
        ]
        for work in posted:
            work.wait()

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int]) -> None:
        """Between flat tensors on `device`, cut by rank into parts of the given lengths."""
        dist.all_to_all_single(incoming, outgoing, received, sent, group=self._group)

    def broadcast(self, values: Tensor, source: int) -> None:
        """In place, on `device`."""
        dist.broadcast(values, group=self._group, group_src=source)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_on_leader(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size * self.leads
        dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def value_of(self, value: T, source: int) -> T:
        """That rank's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=source, group=self._group)
        return box[0]

    def pass_on(self, value: T, distance: int) -> T:
        """Give a value to the rank that far on, round the ring, and take one from the rank that far back."""
        if self.size == 1:
            return value
        outgoing = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8).to(self.device)
        sent, received, source = [0] * self.size, [0] * self.size, (self.rank - distance) % self.size
        sent[(self.rank + distance) % self.size] = len(outgoing)
        received[source] = self.gather(len(outgoing))[source]
        incoming = outgoing.new_empty(received[source])
        dist.all_to_all_single(incoming, outgoing, received, sent, group=self._group)
        return pickle.loads(incoming.cpu().numpy().tobytes())

    def by_leader(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or raises its error."""
        result: Any = None
        if self.leads:
            try:
                result = work()
            except ElasticError as error:
                result = error
        result = self.value_of(result, source=0)
        if isinstance(result, ElasticError):
            raise result
        return result

    def _reduce(self, values: Tensor, op: Any) -> Tensor:
        if self.size == 1:
            return values
        reduced = to_device(values, self.device)
        dist.all_reduce(reduced, op, group=self._group)
        return reduced.to(values.device)
