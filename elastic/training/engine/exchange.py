"""Exact mode's sum of gradients over ranks, with the additions of a single worker at any size.

Each parameter is cut evenly, as ZeRO-3 cuts it. Ranks send each other their parts unsummed, and each adds
what it gets in the micro-batches' order. So every link carries the same load, at every ZeRO stage.
"""

from collections.abc import Callable, Sequence
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from elastic.checkpoint.layout import even_share
from elastic.checkpoint.pieces import Piece
from elastic.ranks import Ranks
from elastic.training.optim.buckets import padded_with

BUCKET_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 25}


class OrderedSum:
    """This rank's even share of the sum. In each pass, `take` the gradients that come, then `flush`."""

    def __init__(
        self,
        sizes: Sequence[int],
        ranks: Ranks,
        dtype: torch.dtype,
        all_to_all: Callable[[Tensor, Tensor], object] = dist.all_to_all_single,
    ) -> None:
        self._ranks, self._sizes, self._all_to_all = ranks, sizes, all_to_all
        self._zeros = torch.zeros(ranks.size, dtype=dtype, device=ranks.device)
        self._buckets = _buckets(sizes, BUCKET_ELEMENTS[ranks.device.type])
        self._bucket_of = {index: number for number, bucket in enumerate(self._buckets) for index in bucket}
        widths = [-(-size // ranks.size) for size in sizes]
        self._shapes = [[(ranks.size, widths[i]) for i in bucket] for bucket in self._buckets]
        self._padding = [[self._zeros[: -sizes[i] % ranks.size] for i in bucket] for bucket in self._buckets]
        self.flat = torch.zeros(sum(widths), device=ranks.device)
        self._totals = self.flat.split([sum(widths[i] for i in bucket) for bucket in self._buckets])
        padded = self.flat.split(widths[::-1])[::-1]
        shares = [even_share(size, ranks.rank, ranks.size) for size in sizes]
        self.shares = [part[: stop - start] for part, (start, stop) in zip(padded, shares, strict=True)]
        """Views of `flat`, by parameter."""
        self._ready: list[dict[int, Tensor]] = [{} for _ in self._buckets]
        self._sent = 0
        self.live = ranks.size
        """The ranks from this one up are running fillers, whose gradients are not added."""

    def take(self, index: int, gradient: Tensor) -> None:
        if self._ranks.size == 1:
            self.shares[index] += gradient
            return
        ready, buckets = self._ready, self._buckets
        ready[self._bucket_of[index]][index] = gradient
        while self._sent < len(buckets) and len(ready[self._sent]) == len(buckets[self._sent]):
            self._exchange_next()

    def flush(self) -> None:
        """Send what waits for a parameter that the micro-batch did not use."""
        while self._ranks.size > 1 and self._sent < len(self._buckets):
            ready = self._ready[self._sent]
            for index in self._buckets[self._sent] - ready.keys():
                ready[index] = self._zeros.new_zeros(self._sizes[index])
            self._exchange_next()
        self._sent = 0

    def _exchange_next(self) -> None:
        outgoing = self._by_rank(self._sent)
        incoming = torch.empty_like(outgoing)
        self._all_to_all(incoming, outgoing)
        add_rows = add_rows_on_gpu if incoming.is_cuda else add_rows_on_cpu
        add_rows(self._totals[self._sent], incoming[: self.live])
        self._sent += 1

    def _by_rank(self, number: int) -> Tensor:
        """A bucket's gradients as a matrix, with a row for each rank."""
        parts: Sequence[Tensor] = list(map(self._ready[number].pop, self._buckets[number]))
        shapes, padding = self._shapes[number], self._padding[number]
        if any(map(Tensor.numel, padding)):
            parts = torch.cat(padded_with(parts, padding)).split(list(map(prod, shapes)))
        matrices = list(map(Tensor.view, parts, shapes))
        return torch.cat(matrices, dim=1) if len(matrices) > 1 else matrices[0].contiguous()


def add_rows_on_cpu(total: Tensor, rows: Tensor) -> None:
    """`for row in rows: total += row`, as one operation. `sum` and `cumsum` would round otherwise."""
    total[None].index_add_(0, torch.zeros(len(rows), dtype=torch.int64), rows.float())


def add_rows_on_gpu(total: Tensor, rows: Tensor) -> None:
    """The same. There `index_add_` keeps no order, but this kernel takes one thread down each column."""
    lengths = torch.full((1,), len(rows) + 1, device=total.device)
    total.copy_(torch.segment_reduce(torch.cat([total[None], rows]), "sum", lengths=lengths, unsafe=True)[0])


def handover(shares: Sequence[Tensor], masters: Sequence[Piece], ranks: Ranks) -> Callable[[], Tensor]:
    """A call that takes the sums to the ranks that hold their weights. It returns this rank's, joined."""
    return (_ToEveryone if masters[0].replicated else _ToOwners)(shares, masters, ranks)


class _ToEveryone:
    """Stage 0. A rank gives zeros outside its shares, which makes an all-reduce exact."""

    def __init__(self, shares: Sequence[Tensor], masters: Sequence[Piece], ranks: Ranks) -> None:
        sizes = [len(master.data) for master in masters]
        self._shares, self._flat = list(shares), shares[0].new_empty(sum(sizes))
        self._places = [
            whole[slice(*even_share(len(whole), ranks.rank, ranks.size))] for whole in self._flat.split(sizes)
        ]

    def __call__(self) -> Tensor:
        self._flat.zero_()
        torch._foreach_copy_(self._places, self._shares)
        dist.all_reduce(self._flat)
        return self._flat


class _ToOwners:
    """Stages 1 and 2, where a rank holds a few whole parameters and parts of two more."""

    def __init__(self, shares: Sequence[Tensor], masters: Sequence[Piece], ranks: Ranks) -> None:
        sizes = [prod(master.shape) for master in masters]
        held = [(index, one.start, one.stop) for index, one in enumerate(masters) if len(one.data)]
        self._nothing = shares[0][:0]

        def overlap(rank: int, index: int, start: int, stop: int) -> slice:
            """The part of that rank's share of a parameter which lies in the range."""
            first, last = even_share(sizes[index], rank, ranks.size)
            return slice(min(max(start, first), last) - first, max(min(stop, last), first) - first)

        sent = [
            [shares[one[0]][overlap(ranks.rank, *one)] for one in theirs] for theirs in ranks.gather(held)
        ]
        self._outgoing = [part for parts in sent for part in parts if len(part)]
        self._send_sizes = [sum(map(len, parts)) for parts in sent]
        # They come by rank, and are wanted by parameter.
        coming = [[overlap(rank, *one) for one in held] for rank in range(ranks.size)]
        lengths = [[part.stop - part.start for part in parts] for parts in coming]
        self._receive_sizes = list(map(sum, lengths))
        parts = [(place, length) for row in lengths for place, length in enumerate(row) if length]
        self._part_sizes = [length for _, length in parts]
        self._order = sorted(range(len(parts)), key=lambda number: parts[number][0])

    def __call__(self) -> Tensor:
        incoming = self._nothing.new_empty(sum(self._receive_sizes))
        outgoing = torch.cat([self._nothing, *self._outgoing])
        dist.all_to_all_single(incoming, outgoing, self._receive_sizes, self._send_sizes)
        del outgoing
        parts = incoming.split(self._part_sizes or [0])
        return torch.cat([self._nothing, *map(parts.__getitem__, self._order)])


def _buckets(sizes: Sequence[int], elements: int) -> list[list[int]]:
    """Parameters in about the order that their gradients come, grouped to make few exchanges."""
    buckets: list[list[int]] = [[]]
    filled = 0
    for index in reversed(range(len(sizes))):
        if filled >= elements:
            buckets.append([])
            filled = 0
        buckets[-1].append(index)
        filled += sizes[index]
    return buckets
