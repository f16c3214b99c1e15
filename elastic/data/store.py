"""A set's documents, as a task reads them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Protocol

import numpy as np

from elastic.data.documents import Document


class Table(Protocol):
    """As much of a one-dimensional array as can be had without holding all of it."""

    def __len__(self) -> int: ...

    def __getitem__(self, place: Any, /) -> Any: ...

    def searchsorted(self, value: int, /, side: Literal["left", "right"] = "left") -> Any: ...


class TokenStore(ABC):
    """Numbered documents with their boundaries, loss masks and source rows. Opening it reads none of them."""

    token_count: int
    size: int
    """The bytes that it takes in storage."""
    is_remote: bool = False
    """Whether a read may wait for a network, and so is worth starting early."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def document(self, index: int) -> Document:
        """Tokens and boundaries are int64, and the mask is bool."""

    @abstractmethod
    def window(self, start: int, stop: int) -> np.ndarray:
        """Tokens `start` to `stop` of all the documents laid end to end, as int64."""

    @abstractmethod
    def mask_window(self, start: int, stop: int) -> np.ndarray | None:
        """Which of a window's tokens are labels. None if no document of the set has a loss mask or fields."""

    @abstractmethod
    def documents_in(self, start: int, stop: int) -> range:
        """The documents that a window touches."""

    @abstractmethod
    def source(self, index: int) -> tuple[str, int]:
        """The document's file, and its line there; in a file with no lines, its row. Both count from 1."""

    @abstractmethod
    def iter_lengths(self) -> Iterator[np.ndarray]:
        """The number of tokens in every document, a stretch of documents at a time."""

    def lengths(self) -> np.ndarray:
        """The number of tokens in every document. It grows with the set, so call it inside `table`."""
        return np.concatenate([*self.iter_lengths()])

    def table(self, name: str, build: Callable[[], Iterable[np.ndarray]]) -> Table:
        """The integers that `build` yields, end to end: for an index that takes a pass over the whole set.

        It is built once and kept with the store, so `name` must spell out every setting that it depends on.
        """
        return np.concatenate([*build()], dtype=np.int64)
