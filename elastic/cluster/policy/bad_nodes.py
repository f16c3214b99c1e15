"""Which nodes to do without, because they are slow or compute wrongly."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from elastic.cluster.policy.sizes import passes
from elastic.cluster.policy.strikes import Strikes
from elastic.runs.audits import Mismatch

_LEAST_GAIN = 1.15
"""A slowdown is an estimate, and a move has a cost."""
_FIRST_SPELL_SECONDS = 1800
_FRUITLESS_MISMATCHES = 3

Without = Callable[[Collection[str]], Sequence[str]]
"""Where the workers would go without these nodes, or any that is shunned. Empty below the minimum."""


class SlowNodes:
    """A node that is left stays out for a spell, which doubles each time, so that the run does not flap."""

    def __init__(self, strikes: Strikes, micro_batches: int) -> None:
        self._strikes, self._micro_batches = strikes, micro_batches
        self._spells: Counter[str] = Counter()
        self._excused_until: dict[int, float] = {}

    def share_out(self, micro_batches: int) -> None:
        self._micro_batches = micro_batches

    def leave(
        self, now: float, slowdowns: Mapping[int, float], nodes: Sequence[str], without: Without
    ) -> list[str]:
        """Shun the nodes that the run is faster without, and return them. The arguments are by rank."""
        # A rank that is slow on its new node too may have more work than the others, and would be on any.
        if any(now < self._excused_until.get(rank, -math.inf) for rank in slowdowns):
            return []
        leaving = _worth_leaving(slowdowns, nodes, self._micro_batches, without)
        for node in leaving:
            spell = _FIRST_SPELL_SECONDS * 2 ** self._spells[node]
            self._spells[node] += 1
            self._strikes.shun(node, now + spell)
            self._excused_until |= {rank: now + spell for rank in slowdowns if nodes[rank] == node}
        return leaving


def _worth_leaving(
    slowdowns: Mapping[int, float], nodes: Sequence[str], micro_batches: int, without: Without
) -> list[str]:
    """The slowest nodes, as many of them as make the step shortest. None if that would gain little."""
    by_node = {nodes[rank]: slowdowns[rank] for rank in sorted(slowdowns, key=slowdowns.__getitem__)}
    slowest = sorted(by_node, key=by_node.__getitem__, reverse=True)
    paces = [*(by_node[node] for node in slowest), 1.0]
    best, shortest = 0, passes(len(nodes), micro_batches) * paces[0] / _LEAST_GAIN
    for count in range(1, len(slowest) + 1):
        workers = len(without(slowest[:count]))
        if workers and (length := passes(workers, micro_batches) * paces[count]) < shortest:
            best, shortest = count, length
    return slowest[:best]


class WrongNodes:
    """Told of each failed audit. A node that is convicted is shunned for good, and the second time barred."""

    def __init__(self, strikes: Strikes) -> None:
        self._strikes = strikes
        self._convicted: set[str] = set()
        self._back_to: int | None = None
        self._fruitless = 0
        self._dispute: Collection[str] = ()
        self._benched: str | None = None
        """One side of that dispute, which sits out so that another node can give its opinion."""

    def remember(self, culprits: Collection[str]) -> None:
        """Those in the journal. An earlier driver's may have been mended since, so none is barred."""
        for node in culprits:
            self._strikes.shun(node, math.inf)

    def note(self, mismatch: Mismatch, back_to: int, without: Without, nodes: Collection[str]) -> bool:
        """Whether another attempt may do better. `nodes` are all those that have room for a worker."""
        if back_to != self._back_to:
            self._back_to, self._fruitless, self._dispute, self._benched = back_to, 0, (), None
        culprits = mismatch.culprits or self._in_both_disputes(mismatch.suspects)
        if culprits and self._benched and self._benched not in culprits:
            self._strikes.pardon(self._benched)
            self._benched = None
        changes = [self._convict(node, is_alone=set(nodes) <= {node}) for node in culprits]
        if not culprits and len(mismatch.suspects) > 1 and not self._benched:
            # A known answer settles it with the same nodes, unless that has just been tried.
            changes.append(
                (self._fruitless > 0 or not mismatch.known_answer) and self._bench(mismatch, without)
            )
        self._fruitless = 0 if any(changes) else self._fruitless + 1
        return self._fruitless < _FRUITLESS_MISMATCHES

    def _in_both_disputes(self, suspects: Collection[str]) -> list[str]:
        common = [node for node in suspects if node in self._dispute]
        return common if self._benched and len(common) == 1 else []

    def _convict(self, node: str, is_alone: bool) -> bool:
        """Whether that changes where the workers can go."""
        if is_alone:
            return False
        if node in self._convicted:
            self._strikes.bar(node)
        self._convicted.add(node)
        self._strikes.shun(node, math.inf)
        return True

    def _bench(self, mismatch: Mismatch, without: Without) -> bool:
        for node in mismatch.suspects:
            if len(set(without([node]))) > 1:
                self._dispute, self._benched = mismatch.suspects, node
                self._strikes.shun(node, math.inf)
                return True
        return False
