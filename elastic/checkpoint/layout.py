"""Which writer holds which elements of each tensor. It stays small at any number of writers."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from pydantic import BaseModel

LAYOUT = "layout.json"


class Span(NamedTuple):
    """`writers` consecutive writers from `first`, each holding the next `length` elements."""

    first: int
    writers: int
    length: int


class Overlap(NamedTuple):
    """Elements `start` to `stop` of a tensor, which begin `offset` elements into a writer's fragment."""

    writer: int
    offset: int
    start: int
    stop: int


class StoredTensor(BaseModel):
    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it."""
    spans: list[Span]

    def overlaps(self, start: int, stop: int) -> Iterator[Overlap]:
        """The stored fragments that cover a flat range."""
        position = 0
        for first, writers, length in self.spans:
            low, high = max(start, position), min(stop, position + writers * length)
            while low < high:
                skipped, offset = divmod(low - position, length)
                end = min(high, low + length - offset)
                yield Overlap(first + skipped, offset, low, end)
                low = end
            position += writers * length


class Layout(BaseModel):
    tensors: dict[str, StoredTensor]
    """By `<kind>/<name>`, such as `weight/lm_head.weight` or `exp_avg/lm_head.weight`."""


def spans_of(shape: Sequence[int], ranges: Iterable[tuple[int, int]]) -> list[Span]:
    """Compress each writer's `(start, length)`, checking that together they hold every element once."""
    spans: list[Span] = []
    position = 0
    for start, writer, length in sorted((s, w, n) for w, (s, n) in enumerate(ranges) if n):
        if start != position:
            break
        position += length
        if spans and spans[-1].length == length and spans[-1].first + spans[-1].writers == writer:
            spans[-1] = spans[-1]._replace(writers=spans[-1].writers + 1)
        else:
            spans.append(Span(writer, 1, length))
    else:
        if position == prod(shape):
            return spans
    raise ValueError(f"the ranks' fragments do not tile a tensor of shape {tuple(shape)}, at {position}")


def even_share(length: int, rank: int, ranks: int) -> tuple[int, int]:
    """The start and stop of a rank's part, cut as ZeRO-3 cuts."""
    part = -(-length // ranks)
    return min(rank * part, length), min((rank + 1) * part, length)
