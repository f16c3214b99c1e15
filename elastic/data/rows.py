"""For tasks whose samples are one row of the user's files each: encoding a row, and reading it back."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from elastic.data.chat.values import BrokenRowError, UnusableRowError, as_list, as_text, is_blank
from elastic.data.documents import Document, Malformed, Row, Sample, Unusable
from elastic.data.ids import describe
from elastic.data.store import TokenStore


def _tokens_and_fields(document: Document) -> Sample:
    return {"input_ids": document.tokens, **document.fields}


class Rows:
    """A sample for each document. By default it is the tokens, as `input_ids`, and the document's fields."""

    def __init__(self, store: TokenStore, make: Callable[[Document], Sample] = _tokens_and_fields) -> None:
        self.store = store
        self._make = make

    def __len__(self) -> int:
        return len(self.store)

    def sample(self, index: int, rng: np.random.Generator | None = None) -> Sample:
        return self._make(self.store.document(index))

    def documents(self, index: int) -> Sequence[int]:
        return [index]


class RowEncoder(ABC):
    """An encoder that takes one row at a time."""

    fields: Sequence[Sequence[str]]
    """The sets of columns that a row may have, best first."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """For a class outside this package, its source and the task's options key the cache already."""
        return {}

    @abstractmethod
    def encode_row(self, row: Row) -> Document | Unusable | Malformed: ...

    def encode(self, rows: Sequence[Row]) -> Sequence[Document | Unusable | Malformed]:
        return [self._result(row) for row in rows]

    def _result(self, row: Row) -> Document | Unusable | Malformed:
        try:
            return self.encode_row(row)
        except BrokenRowError as error:
            return Malformed(str(error))
        except UnusableRowError as error:
            return Unusable(str(error))


def text_in(row: Row, field: str) -> str:
    """For `encode_row`. A row with no text there is counted as unusable, and any other value is an error."""
    if not (text := as_text(row[field], f'field "{field}"')).strip():
        raise UnusableRowError(f'no text in "{field}"')
    return text


def number_in(row: Row, field: str) -> float:
    """The same for a number, which in CSV is text."""
    if is_blank(row[field]):
        raise UnusableRowError(f'no number in "{field}"')
    return as_number(row[field], f'field "{field}"')


def list_in(row: Row, field: str) -> list[Any]:
    """The same for a list, which in CSV is JSON, or as Python prints it."""
    if not (values := as_list(row[field], f'field "{field}"')):
        raise UnusableRowError(f'no list in "{field}"')
    return values


def as_number(value: object, what: str) -> float:
    with suppress(ValueError, OverflowError):
        if isinstance(value, str | int | float | Decimal) and math.isfinite(number := float(value)):
            return number
    hint = "; write it with a decimal point and no other mark" if re.search(r"\d[, ]\d", str(value)) else ""
    raise BrokenRowError(f"{what} is {describe(value)}, not a finite number{hint * isinstance(value, str)}")
