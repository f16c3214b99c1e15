"""The plan after the training sets or their weights have changed: each set goes on from its own position."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from elastic.config.data import Mixing
from elastic.config.schema import RunConfig
from elastic.data.order.position import Position, SetPosition
from elastic.data.order.shuffles import nth_value
from elastic.data.plan import Plan, SampleRef, Shares, check_sizes, permuted
from elastic.data.prepared import PreparedData
from elastic.seeds import derive_seed


def plan_of(config: RunConfig, data: PreparedData, sizes: Sequence[int]) -> Plan:
    """The plan from the data's position on, given how many samples the task makes of each training set."""
    check_sizes(config, data, sizes)
    position = data.position or Position(sizes=list(sizes))
    weights = [one.weight for one in config.data.train_sets]
    return plan_from(position, config.seed, config.train.global_batch, weights, config.data.mixing)


def plan_from(
    position: Position, seed: int, global_batch: int, weights: Sequence[float | None], mixing: Mixing
) -> Plan:
    kind = RemixedPlan if position.sets else Plan
    return kind(seed, global_batch, position.sizes, weights, mixing, position)


class RemixedPlan(Plan):
    """Sets take evenly spaced turns. Without weights, they first finish together the epoch that was begun."""

    def __init__(
        self,
        seed: int,
        global_batch: int,
        sizes: Sequence[int],
        weights: Sequence[float | None],
        mixing: Mixing,
        position: Position,
    ) -> None:
        super().__init__(seed, global_batch, sizes, weights, mixing, position)
        self._sets, self._epochs = position.sets, Fraction(position.epochs)
        self._turn = global_batch if mixing == "size" else 1
        """How many samples a set gives at a time."""
        self._owed = sum(one.due for one in self._sets)
        self._first_epoch = Shares([one.due for one in self._sets])
        self._later = self.shares if mixing == "weight" else Shares(self.used)

    def step(self, step: int, places: Iterable[int] | None = None) -> list[SampleRef]:
        first = self.first_of(step)
        places = range(self.global_batch) if places is None else places
        return [self._sample(*self._draw(first + place)) for place in places]

    def source_of(self, step: int) -> int | None:
        before, after = self._taken(self.first_of(step)), self._taken(self.seen(step))
        givers = [source for source, count in enumerate(after) if count > before[source]]
        return givers[0] if len(givers) == 1 else None

    def passes_in(self, steps: int) -> list[float]:
        return [one.drawn / one.size for one in self.sets_after(steps)]

    def sets_after(self, step: int) -> list[SetPosition]:
        """Where each set stands at the end of that step."""
        seen = self.seen(step)
        epochs = -(-max(0, seen - self._owed) // self.samples_per_epoch)
        by_epoch_end = self._taken(self._owed + epochs * self.samples_per_epoch)
        return [
            one.model_copy(update={"drawn": self._drawn(source, taken), "due": by_epoch_end[source] - taken})
            for source, (one, taken) in enumerate(zip(self._sets, self._taken(seen), strict=True))
        ]

    def epochs_in(self, seen: int) -> Fraction:
        if seen < self._owed:
            return self._epochs + (self._epochs_after_owed - self._epochs) * seen / self._owed
        return self._epochs_after_owed + Fraction(seen - self._owed, self.samples_per_epoch)

    def _samples_for(self, epochs: Fraction) -> Fraction:
        if self._owed and epochs < self._epochs_after_owed:
            return (epochs - self._epochs) / (self._epochs_after_owed - self._epochs) * self._owed
        return self._owed + (epochs - self._epochs_after_owed) * self.samples_per_epoch

    @property
    def _epochs_after_owed(self) -> Fraction:
        return Fraction(math.floor(self._epochs) + 1) if self._owed else self._epochs

    def _draw(self, position: int) -> tuple[int, int]:
        """The set that gives this sample of the mix, and how many it has given to the mix before."""
        is_owed = position < self._owed
        turn, within = divmod(position if is_owed else position - self._owed, self._turn)
        source, turns = (self._first_epoch if is_owed else self._later).owner(turn)
        return source, (0 if is_owed else self._sets[source].due) + turns * self._turn + within

    def _taken(self, seen: int) -> list[int]:
        first = self._first_epoch.counts(min(seen, self._owed) // self._turn)
        later = self._later.counts(max(0, seen - self._owed) // self._turn)
        return [(one + other) * self._turn for one, other in zip(first, later, strict=True)]

    def _drawn(self, source: int, taken: int) -> int:
        """The set's own position, once it has given that many samples to the mix."""
        one = self._sets[source]
        if self.mixing == "weight" or taken < one.due:
            return one.drawn + taken
        passes, place = divmod(taken - one.due, self.used[source])
        return (-(-(one.drawn + one.due) // one.size) + passes) * one.size + place

    def _sample(self, source: int, taken: int) -> SampleRef:
        one = self._sets[source]
        epoch, place = divmod(self._drawn(source, taken), one.size)
        if (shuffle := one.shuffle) and shuffle.epoch == epoch:
            if shuffle.batch is None:
                return SampleRef(source, epoch, nth_value(shuffle, place))
            ticket, within = divmod(place, shuffle.batch)
            if ticket < one.size // shuffle.batch:
                place = nth_value(shuffle, ticket) * shuffle.batch + within
        key = derive_seed(self.seed, "order", *([] if one.order is None else [one.order]), epoch)
        return SampleRef(source, epoch, permuted(place, one.size, key))
