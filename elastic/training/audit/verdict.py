"""Who is wrong, when workers give different results for one micro-batch."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from elastic.runs.audits import Fingerprint

Agree = Callable[[Fingerprint, Fingerprint], bool]


@dataclass(frozen=True)
class Opinion:
    """A rank may give several."""

    rank: int
    fingerprint: Fingerprint
    passed_self_test: bool = True


@dataclass(frozen=True)
class Finding:
    evidence: str
    """With culprits, it ends a sentence that names them."""
    culprits: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    none_repeats: bool = False
    """No rank agreed even with itself, which is also how a task with state of its own looks."""


class MismatchError(Exception):
    """Raised on every rank alike."""

    def __init__(self, step: int, finding: Finding) -> None:
        self.step, self.finding = step, finding


@dataclass
class _Camp:
    """The ranks that gave one result."""

    ranks: set[int] = field(default_factory=set)
    results: dict[str, Fingerprint] = field(default_factory=dict)
    """One for each kind of machine, since only those of a kind are held to the same bits."""

    def admits(self, fingerprint: Fingerprint, agree: Agree) -> bool:
        return all(agree(fingerprint, one) for one in self.results.values())


def judge(
    opinions: Sequence[Opinion], nodes: Sequence[str], agree: Agree, known: Fingerprint | None = None
) -> Finding | None:
    """None if all is well. `nodes` is by rank, and `known` is the result from when all was well."""
    if failed := {one.rank for one in opinions if not one.passed_self_test}:
        return _convict(failed, "it failed a test whose answer is known")
    camps = _camps(opinions, agree)
    wrong = [camp for camp in camps if known and not camp.admits(known, agree)]
    if len(camps) == 1:
        # Several nodes that agree outweigh the past, in which the task's code may have been different.
        return _unlike_before(wrong) if wrong and len(set(nodes)) == 1 else None
    memberships = Counter(rank for camp in camps for rank in camp.ranks)
    unsteady = {rank for rank, count in memberships.items() if count > 1}
    if len(unsteady) == len(nodes) > 1:
        evidence = "no worker gave the same result twice for one micro-batch"
        return Finding(evidence, suspects=tuple(sorted(unsteady)), none_repeats=True)
    if majority := _majority(camps, nodes):
        return _convict(_ranks(camp for camp in camps if camp is not majority), "other workers outvoted it")
    if 0 < len(wrong) < len(camps):
        return _unlike_before(wrong)
    if unsteady:
        evidence = "it gave different results for one micro-batch"
        return Finding(evidence, tuple(sorted(unsteady)), none_repeats=len(nodes) == 1)
    evidence = "the workers gave different results for one micro-batch, and no majority says which is right"
    return Finding(evidence, suspects=tuple(sorted(memberships)))


def _camps(opinions: Sequence[Opinion], agree: Agree) -> list[_Camp]:
    camps: list[_Camp] = []
    for one in opinions:
        camp = next((camp for camp in camps if camp.admits(one.fingerprint, agree)), None)
        if camp is None:
            camps.append(camp := _Camp())
        camp.ranks.add(one.rank)
        camp.results.setdefault(one.fingerprint.kernels, one.fingerprint)
    return camps


def _majority(camps: Sequence[_Camp], nodes: Sequence[str]) -> _Camp | None:
    """A node's workers may all be wrong in the same way, so they outvote only each other."""

    def nodes_of(camp: _Camp) -> set[str]:
        return {nodes[rank] for rank in camp.ranks}

    def beats(one: _Camp, other: _Camp) -> bool:
        if nodes_of(one) == nodes_of(other):
            return len(one.ranks) > len(other.ranks)
        return len(nodes_of(one)) > len(nodes_of(other))

    first, *others = sorted(camps, key=lambda camp: (len(nodes_of(camp)), len(camp.ranks)), reverse=True)
    return first if all(beats(first, other) for other in others) else None


def _unlike_before(camps: Iterable[_Camp]) -> Finding:
    return _convict(_ranks(camps), "it did not get the result that the run had got before")


def _ranks(camps: Iterable[_Camp]) -> set[int]:
    return {rank for camp in camps for rank in camp.ranks}


def _convict(ranks: Collection[int], evidence: str) -> Finding:
    return Finding(evidence, culprits=tuple(sorted(ranks)))
