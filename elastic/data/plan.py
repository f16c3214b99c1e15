"""Which samples each step trains on: a pure function of the seed, the sets' sizes and the step.

Stored runs resume through this arithmetic, so a change to it is a change of format.
"""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from elastic.config.data import Mixing
from elastic.config.schema import RunConfig
from elastic.data.order.position import Position
from elastic.errors import DataError
from elastic.seeds import derive_seed

if TYPE_CHECKING:
    from elastic.data.prepared import PreparedData

FEISTEL_ROUNDS = 8


class SampleRef(NamedTuple):
    """Sample `index` of training set `source`, on that set's pass number `epoch`. All count from 0."""

    source: int
    epoch: int
    index: int  # type: ignore[assignment]


def permuted(index: int, size: int, key: int) -> int:
    """Element `index` of the permutation of `range(size)` that `key` selects, in O(1) time and memory.

    A Feistel network permutes the next power of four, and is applied until the value is back in range.
    """
    half = half_width(size)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (round_noise(right, turn, key) & mask)
        index = left << half | right
        if index < size:
            return index


def half_width(size: int) -> int:
    # Halves of a bit or two would reach only a few of the possible orders.
    return max(3, ((size - 1).bit_length() + 1) // 2)


def round_noise(right: int, turn: int, key: int) -> int:
    return xxhash.xxh3_64_intdigest((right << 8 | turn).to_bytes(8, "little"), key)


class Shares:
    """Deals out positions by weight: each set takes an evenly spaced share of what those before it left."""

    def __init__(self, weights: Sequence[Fraction | int]) -> None:
        self.weights = weights
        self._of_rest = [Fraction(one) / (sum(weights[place:]) or 1) for place, one in enumerate(weights)]

    def owner(self, position: int) -> tuple[int, int]:
        """The set that takes the position, and how many it has taken before."""
        for source, share in enumerate(self._of_rest):
            taken = position * share.numerator // share.denominator
            if (position + 1) * share.numerator // share.denominator > taken:
                return source, taken
            position -= taken
        raise AssertionError("the last set takes every position that is left")

    def counts(self, positions: int) -> list[int]:
        """How many of the first so many positions each set takes."""
        counts = []
        for share in self._of_rest:
            counts.append(positions * share.numerator // share.denominator)
            positions -= counts[-1]
        return counts


def check_sizes(config: RunConfig, data: "PreparedData", sizes: Sequence[int]) -> None:
    """`sizes` are how many samples the task makes of each training set."""
    batch = config.train.global_batch
    for one, size in zip(data.train, sizes, strict=True):
        if size == 0:
            raise DataError(
                f"data set {one.name} is too small: its {one.tokens:,} training tokens make no sample "
                f"at data.seq_len {config.data.seq_len}; add data or lower data.seq_len"
            )
        if config.data.mixing == "size" and size < batch:
            raise DataError(
                f"data set {one.name} has {size:,} samples, but with data.mixing: size it must fill a "
                f"step of {batch}; add data, lower train.global_batch or mix by weight"
            )


class Plan:
    """The order of the training samples. It has no state, so any step costs the same to look up."""

    def __init__(
        self,
        seed: int,
        global_batch: int,
        sizes: Sequence[int],
        weights: Sequence[float | None] = (),
        mixing: Mixing = "concatenate",
        position: Position | None = None,
    ) -> None:
        """With a `position`, it plans the steps after that one's."""
        self.seed = seed
        self.global_batch = global_batch
        self.sizes = list(sizes)
        self.mixing = mixing
        self.first_step, self._offset = (position.step + 1, position.offset) if position else (1, 0)
        # Mixed by size, a set's last partial batch is left out of each epoch; a different one each time.
        self.used = [size - size % global_batch for size in sizes] if mixing == "size" else self.sizes
        if not self.used or min(self.used) < 1:
            raise ValueError(f"every set must have samples to give, not {self.used}")
        self._starts = [0, *accumulate(self.used)]
        self.samples_per_epoch = self._starts[-1]
        self.shares = Shares([Fraction(str(weight or 1)) for weight in weights or [1] * len(sizes)])

    @property
    def steps_per_epoch(self) -> float:
        return self.samples_per_epoch / self.global_batch

    def seen(self, step: int) -> int:
        """How many samples this mix has given by the end of the step."""
        return self._offset + (step + 1 - self.first_step) * self.global_batch

    def first_of(self, step: int) -> int:
        """How many it has given before the step."""
        if step < self.first_step:
            raise ValueError(f"steps count from {self.first_step}, not {step}")
        return self.seen(step - 1)

    def epochs_in(self, seen: int) -> Fraction:
        return Fraction(seen, self.samples_per_epoch)

    def steps_for(self, epochs: float) -> int:
        # The decimal that the user wrote, so that 0.1 epochs of 30 steps is 3 steps and not 4.
        left = self._samples_for(Fraction(str(epochs))) - self._offset
        return self.first_step - 1 + math.ceil(left / self.global_batch)

    def passes_in(self, steps: int) -> list[float]:
        """How many times that many steps go through each set."""
        seen, weights = self.seen(steps), self.shares.weights
        if self.mixing != "weight":
            return [seen / self.samples_per_epoch] * len(self.sizes)
        drawn = [seen * weight / sum(weights) for weight in weights]
        return [float(count / size) for count, size in zip(drawn, self.sizes, strict=True)]

    def ends_epoch(self, step: int) -> bool:
        """Whether the step holds the last sample of an epoch."""
        return math.floor(self.epochs_in(self.seen(step))) > math.floor(self.epochs_in(self.seen(step - 1)))

    def step(self, step: int, places: Iterable[int] | None = None) -> list[SampleRef]:
        """The global batch of a step, counting from 1, or only these places in it.

        Micro-batch `k` is the batch's `k`th slice.
        """
        start = self.first_of(step)
        places = range(self.global_batch) if places is None else places
        if self.mixing == "size":
            source, epoch, first = self._ticket(step)
            return [self._of_source(source, epoch, first + place) for place in places]
        draw = self._by_weight if self.mixing == "weight" else self._from_all
        return [draw(start + place) for place in places]

    def source_of(self, step: int) -> int | None:
        """The set that gives all of the step's samples, if one does. The batch is not planned to find out."""
        if len(self.sizes) == 1:
            return 0
        if self.mixing == "size":
            return self._ticket(step)[0]
        start, stop = self.first_of(step), self.seen(step)
        if self.mixing == "weight":
            given = [*map(operator.sub, self.shares.counts(stop), self.shares.counts(start))]
            return given.index(self.global_batch) if self.global_batch in given else None
        # Shuffled together, so this ends at the first sample from another set.
        sources = (self._from_all(position).source for position in range(start, stop))
        first = next(sources)
        return first if all(source == first for source in sources) else None

    def _samples_for(self, epochs: Fraction) -> Fraction:
        return epochs * self.samples_per_epoch

    def _from_all(self, position: int) -> SampleRef:
        epoch, place = divmod(position, self.samples_per_epoch)
        index = permuted(place, self.samples_per_epoch, derive_seed(self.seed, "order", epoch))
        source = bisect_right(self._starts, index) - 1
        return SampleRef(source, epoch, index - self._starts[source])

    def _by_weight(self, position: int) -> SampleRef:
        source, taken = self.shares.owner(position)
        return self._of_source(source, *divmod(taken, self.sizes[source]))

    def _ticket(self, step: int) -> tuple[int, int, int]:
        """The step's set, its epoch, and its first place in that set's order.

        Each set holds a ticket for every batch it can fill, and each epoch shuffles the tickets.
        """
        tickets = self.samples_per_epoch // self.global_batch
        epoch, place = divmod(step - 1, tickets)
        start = permuted(place, tickets, derive_seed(self.seed, "tickets", epoch)) * self.global_batch
        source = bisect_right(self._starts, start) - 1
        return source, epoch, start - self._starts[source]

    def _of_source(self, source: int, epoch: int, place: int) -> SampleRef:
        key = derive_seed(self.seed, "order", source, epoch)
        return SampleRef(source, epoch, permuted(place, self.sizes[source], key))
