"""What a task and the token store say to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

Row = Mapping[str, Any]
Sample = dict[str, np.ndarray]


@dataclass(frozen=True)
class Document:
    """One row of a user's file, as tokens."""

    tokens: np.ndarray
    boundaries: np.ndarray | None = None
    """Where each part (a sentence, a span) ends, as offsets into `tokens`."""
    loss_mask: np.ndarray | None = None
    """Which tokens are labels. None means all."""
    cut: str | None = None
    """What the row lost, if it was cut short. Such rows are counted by this and reported."""
    warnings: tuple[str, ...] = ()
    """Phrases to count and report, each of which follows its count: `answer(s) lost their reasoning`."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Labels, scores and the like: numbers or arrays of them, by name. They are read back as arrays."""

    @classmethod
    def of_parts(cls, parts: Sequence[Sequence[int] | np.ndarray], **others: Any) -> "Document":
        """Several sequences of tokens, which `parts` gives back."""
        filled = [np.asarray(part) for part in parts if len(part)]
        tokens = np.concatenate(filled) if filled else np.empty(0, np.int64)
        return cls(tokens, np.cumsum([len(part) for part in parts]), **others)

    def parts(self) -> list[np.ndarray]:
        """The tokens, cut at the boundaries."""
        return [self.tokens] if self.boundaries is None else np.split(self.tokens, self.boundaries[:-1])


@dataclass(frozen=True)
class Unusable:
    """A well-formed row that the task cannot learn from. It is counted by its reason and reported."""

    reason: str


@dataclass(frozen=True)
class Malformed:
    """A broken row. It stops the preparation with its file, its row and this cause."""

    cause: str


class Encoder(Protocol):
    """Turns rows into documents.

    It may also have `optional_fields`, the columns that a row brings along if it has them; `reads_json`,
    true to be given a table's nested values as JSON would give them; and `reads_class_names`, true to be
    given the name of a class that a table of `datasets` holds as a number.
    """

    @property
    def fields(self) -> Sequence[Sequence[str]]:
        """The sets of columns that a row may have, best first: `[["messages"], ["prompt", "completion"]]`."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """All that decides the tokens, beside the files and the tokenizer. It keys the cache."""

    def encode(self, rows: Sequence[Row]) -> Sequence[Document | Unusable | Malformed]:
        """One result for each row. A row has one of the sets in `fields`, spelled as there."""


class Samples(Protocol):
    """A task's view of a token store, as a numbered list of samples."""

    def __len__(self) -> int: ...

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        """The sample. All its randomness comes from `rng`, which is keyed by seed, epoch and index."""

    def documents(self, index: int) -> Sequence[int]:
        """The store's documents that the sample is cut from."""
