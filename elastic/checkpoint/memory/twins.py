"""Which rank holds the twin of each rank's copy, and what that asks of each node."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

SLOTS = 3
"""The copy being made, the complete one before it, and the one that a save is being written from."""


def twin_holders(nodes: Sequence[str]) -> list[int | None]:
    """For each rank, given each rank's node: a rank of the next node in a ring. None on a single node."""
    ranks_on = defaultdict(list)
    for rank, node in enumerate(nodes):
        ranks_on[node].append(rank)
    ring, holders = [*ranks_on.values()], dict[int, int]()
    if len(ring) > 1:
        for here, there in zip(ring, [*ring[1:], ring[0]], strict=True):
            holders |= {rank: there[place % len(there)] for place, rank in enumerate(here)}
    return [holders.get(rank) for rank in range(len(nodes))]


def bytes_by_node(nodes: Sequence[str], sizes: Sequence[int]) -> Counter[str]:
    """The most that each node holds, given the size of each rank's share."""
    needed = Counter[str]()
    for node, size, holder in zip(nodes, sizes, twin_holders(nodes), strict=True):
        needed[node] += SLOTS * size
        if holder is not None:
            needed[nodes[holder]] += SLOTS * size
    return needed


def survives(nodes: Sequence[str], lost: Collection[str]) -> bool:
    """Whether every rank's copy is still somewhere once those nodes have gone."""
    return all(
        node not in lost or (holder is not None and nodes[holder] not in lost)
        for node, holder in zip(nodes, twin_holders(nodes), strict=True)
    )
