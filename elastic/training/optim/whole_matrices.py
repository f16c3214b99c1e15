"""Applying a function to whole matrices, when ZeRO leaves each rank only flat fragments of them.

Each matrix has one owner, which collects its parts, applies the function and sends the parts back. That
happens in rounds, so a rank holds a bounded number of elements at a time. The result for a matrix does not
depend on its owner, and so not on the number of ranks.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from elastic.checkpoint.pieces import Piece
from elastic.ranks import Ranks
from elastic.training.optim.matrices import Matrices

ROUND_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
"""What a rank works on in a round, unless one matrix is larger."""
SENT_PER_OWNED = 2
"""A rank may send this many times more than that. With no such slack, ranks would be left idle."""


class Matrix(NamedTuple):
    parameter: int
    start: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def cost(self) -> int:
        """Of its products with itself."""
        return self.size * min(self.rows, self.columns)

    def held(self, ranges: np.ndarray) -> np.ndarray:
        """Its elements on each rank. `ranges` has each rank's start and stop, by parameter."""
        starts, stops = ranges[self.parameter].clip(self.start, self.start + self.size).T
        return stops - starts


Round = list[list[Matrix]]
"""What each rank owns."""


def plan_rounds(matrices: Sequence[Matrix], ranges: np.ndarray, limit: int) -> list[Round]:
    """Each matrix once. No rank's work exceeds an even share by more than the costliest matrix."""
    ranks = ranges.shape[1]
    queues: list[deque[Matrix]] = [deque() for _ in range(ranks)]
    loads, share = np.zeros(ranks), sum(one.cost for one in matrices) / ranks
    for matrix in sorted(matrices, key=lambda one: -one.cost):
        # At stages 1 and 2 most matrices lie whole on one rank, and need not travel.
        held = matrix.held(ranges)
        holder = int(np.where(held == held.max(), loads, np.inf).argmin())
        owner = holder if loads[holder] + matrix.cost <= share else int(loads.argmin())
        queues[owner].append(matrix)
        loads[owner] += matrix.cost
    rounds = []
    while any(queues):
        rounds.append(_take_round(queues, ranges, limit))
    return rounds


def _take_round(queues: list[deque[Matrix]], ranges: np.ndarray, limit: int) -> Round:
    """Ranks take one matrix each in turn, so that the first do not use up what may be sent."""
    taken: Round = [[] for _ in queues]
    owned, sent = [0] * len(queues), np.zeros(len(queues), np.int64)
    turns = deque(rank for rank, queue in enumerate(queues) if queue)
    while turns:
        rank = turns.popleft()
        matrix = queues[rank][0]
        held = matrix.held(ranges)
        held = held * (held[rank] < matrix.size)
        if owned[rank] + matrix.size <= limit and (sent + held).max() <= SENT_PER_OWNED * limit:
            taken[rank].append(queues[rank].popleft())
            owned[rank] += matrix.size
            sent += held
            turns.extend([rank] if queues[rank] else [])
    return taken


class WholeMatrices:
    """For flat tensors that line up with `pieces`. Every rank must make it, and call it, together."""

    def __init__(
        self, pieces: Sequence[Piece], forms: Sequence[Matrices], ranks: Ranks, dtype: torch.dtype
    ) -> None:
        matrices = [
            Matrix(index, number * form.rows * form.columns, form.rows, form.columns)
            for index, form in enumerate(forms)
            for number in range(form.count)
        ]
        ranges = np.stack(ranks.gather(np.array([(piece.start, piece.stop) for piece in pieces])), axis=1)
        limit = max(ROUND_ELEMENTS[ranks.device.type], *(one.size for one in matrices))
        kind = _Replicated if pieces[0].replicated else _Sharded
        self._rounds = [kind(one, ranges, ranks, dtype) for one in plan_rounds(matrices, ranges, limit)]

    def apply_(self, function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> None:
        """Replace each matrix by `function` of it, which is given a copy of its own, in `dtype`."""
        for one in self._rounds:
            one.apply_(function, tensors)


class _Part(NamedTuple):
    """This rank's part of a matrix, within its fragment of the parameter."""

    parameter: int
    start: int
    stop: int

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[self.parameter][self.start : self.stop]


class _Exchange:
    """One round, as this rank takes part in it."""

    def __init__(self, owned: Round, ranges: np.ndarray, ranks: Ranks, dtype: torch.dtype) -> None:
        self._owned, self._ranges, self._ranks = owned, ranges[:, ranks.rank].copy(), ranks
        self._nothing = torch.empty(0, dtype=dtype, device=ranks.device)

    def _part(self, matrix: Matrix) -> _Part:
        first, last = self._ranges[matrix.parameter].tolist()
        start, stop = (min(max(edge, first), last) for edge in (matrix.start, matrix.start + matrix.size))
        return _Part(matrix.parameter, start - first, stop - first)

    def _apply_in_place(
        self, function: Callable[[Tensor], Tensor], matrices: Sequence[Matrix], tensors: Sequence[Tensor]
    ) -> None:
        for matrix in matrices:
            whole = self._part(matrix).of(tensors).view(matrix.rows, matrix.columns)
            # A copy even in the same type: a kernel's rounding can depend on the alignment of its input.
            whole.copy_(function(whole.to(self._nothing, copy=True)))


class _Replicated(_Exchange):
    """At stage 0, where each rank has every matrix. Owners tell the others their results in turn."""

    def apply_(self, function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> None:
        self._apply_in_place(function, self._owned[self._ranks.rank], tensors)
        for owner, matrices in enumerate(self._owned):
            if matrices and self._ranks.size > 1:
                parts = [self._part(matrix).of(tensors) for matrix in matrices]
                message = self._nothing.new_empty(sum(map(len, parts)))
                places = message.split([*map(len, parts)])
                if owner == self._ranks.rank:
                    torch._foreach_copy_(places, parts)
                self._ranks.broadcast(message, owner)
                torch._foreach_copy_(parts, places)


class _Sharded(_Exchange):
    """At stages 1 to 3: one all-to-all to the owners, and one back."""

    def __init__(self, owned: Round, ranges: np.ndarray, ranks: Ranks, dtype: torch.dtype) -> None:
        super().__init__(owned, ranges, ranks, dtype)
        travelling = [[one for one in own if one.held(ranges)[n] < one.size] for n, own in enumerate(owned)]
        self._any_travels, self._collected = any(travelling), travelling[ranks.rank]
        self._at_home = [one for one in owned[ranks.rank] if one not in self._collected]
        parts = [[*map(self._part, theirs)] for theirs in travelling]
        self._sent = [part for theirs in parts for part in theirs if part.stop > part.start]
        self._send_sizes = [sum(part.stop - part.start for part in theirs) for theirs in parts]
        # Parts come by rank and then by matrix. Within a matrix they are joined in the order of their starts.
        lengths = np.array([one.held(ranges) for one in self._collected], np.int64).reshape(-1, ranks.size).T
        self._receive_sizes, self._part_sizes = lengths.sum(1).tolist(), lengths[lengths > 0].tolist()
        numbers = (lengths > 0).cumsum().reshape(lengths.shape) - 1
        self._parts_of = [
            [int(numbers[rank, n]) for rank in ranges[one.parameter, :, 0].argsort() if lengths[rank, n]]
            for n, one in enumerate(self._collected)
        ]

    def apply_(self, function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> None:
        if not self._any_travels:
            self._apply_in_place(function, self._at_home, tensors)
            return
        mine = [part.of(tensors) for part in self._sent]
        outgoing = self._nothing.new_empty(sum(self._send_sizes))
        incoming = self._nothing.new_empty(sum(self._receive_sizes))
        places = outgoing.split([*map(len, mine)]) if mine else ()
        if mine:
            torch._foreach_copy_(places, mine)
        self._ranks.all_to_all(incoming, outgoing, self._receive_sizes, self._send_sizes)
        arrived = incoming.split(self._part_sizes or [0])
        for matrix, numbers in zip(self._collected, self._parts_of, strict=True):
            parts = [arrived[number] for number in numbers]
            result = function(torch.cat(parts).view(matrix.rows, matrix.columns))
            torch._foreach_copy_(parts, result.flatten().split([*map(len, parts)]))
        self._apply_in_place(function, self._at_home, tensors)
        self._ranks.all_to_all(outgoing, incoming, self._send_sizes, self._receive_sizes)
        if mine:
            torch._foreach_copy_(mine, places)
