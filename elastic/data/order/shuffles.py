"""Taking one set's samples out of a shuffle of several, in the order in which it would have given them.

No formula says which places of a shuffle are a set's, so they are counted once, when the run is amended. With
those counts, a look-up shuffles one block of places.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from elastic.data.order.position import Shuffle
from elastic.data.plan import FEISTEL_ROUNDS, half_width, round_noise

_MOST_MARKS = 512
_SHORTEST_STRIDE = 4096


def split_shuffle(sizes: Sequence[int], key: int, epoch: int, start: int, batch: int | None) -> list[Shuffle]:
    """Each set's share of the places from `start` on."""
    bounds = [0, *accumulate(sizes)]
    size = bounds[-1]
    stride = max(_SHORTEST_STRIDE, -(-(size - start) // _MOST_MARKS))
    counts = np.zeros((-(-(size - start) // stride), len(sizes)), np.int64)
    for block, first in enumerate(range(start, size, stride)):
        values = permuted_range(first, min(first + stride, size), size, key)
        counts[block] = np.bincount(np.searchsorted(bounds, values, "right") - 1, minlength=len(sizes))
    marks = np.array(sizes) - counts[::-1].cumsum(axis=0)[::-1]
    shared = {"epoch": epoch, "key": key, "size": size, "batch": batch, "start": start, "stride": stride}
    return [
        Shuffle.model_validate(shared | {"own": own, "marks": column.tolist()})
        for own, column in zip(pairwise(bounds), marks.T, strict=True)
    ]


def nth_value(shuffle: Shuffle, n: int) -> int:
    """The set's value number `n` in the shuffle, counted within the set."""
    block = bisect_right(shuffle.marks, n) - 1
    first = shuffle.start + block * shuffle.stride
    stop = min(first + shuffle.stride, shuffle.size)
    return int(_own_values(first, stop, shuffle.size, shuffle.key, *shuffle.own)[n - shuffle.marks[block]])


def permuted_range(start: int, stop: int, size: int, key: int) -> np.ndarray:
    """`permuted` of each index from `start` to `stop`."""
    half = half_width(size)
    tables, values = _noise_tables(half, key), np.arange(start, stop, dtype=np.int64)
    astray = np.arange(len(values))
    while len(astray):
        left, right = values[astray] >> half, values[astray] & ((1 << half) - 1)
        for table in tables:
            left, right = right, left ^ table[right]
        values[astray] = walked = left << half | right
        astray = astray[walked >= size]
    return values


@lru_cache(256)
def _own_values(start: int, stop: int, size: int, key: int, low: int, high: int) -> np.ndarray:
    values = permuted_range(start, stop, size, key)
    return values[(low <= values) & (values < high)] - low


@lru_cache(2)
def _noise_tables(half: int, key: int) -> np.ndarray:
    """A round sees only half of an index's bits, so all that it can give fits in a small table."""
    width = 1 << half
    return np.array(
        [[round_noise(right, turn, key) % width for right in range(width)] for turn in range(FEISTEL_ROUNDS)]
    )
