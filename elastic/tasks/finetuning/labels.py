"""What the labels of `classify` mean: finding that out from the files, and reading one row's."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from elastic.config.data import DataConfig
from elastic.config.validation import nearest
from elastic.data.chat.values import BrokenRowError, UnusableRowError, as_text, parsed
from elastic.data.documents import Encoder, Row
from elastic.data.files import find_files
from elastic.data.prepared import label_of
from elastic.data.readers.fields import Fields
from elastic.data.readers.formats import read_rows
from elastic.data.readers.parts import Part
from elastic.data.rows import as_number
from elastic.errors import DataError

Problem = Literal["single_label", "multi_label", "regression"]
LABEL_FIELDS = ("label", "labels")

_MOST_FOUND = 1000
_UNLABELLED = "-1"
_MISSING = ("nan", "null", "n/a", "#n/a", "<na>")
"""What tables write in an empty cell."""
_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def name_of(value: object) -> str:
    """A class is the same whether a file holds it as 1, 1.0 or "1"; or as true or "TRUE"."""
    text = str(value) if isinstance(value, bool) else as_text(value, "a label").strip()
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def label_in(row: Row, columns: Sequence[str] = ()) -> Any:
    """A value or a list of them. A table with no lists holds one as JSON, or as Python prints it."""
    if columns:
        values = [row[column] for column in columns]
    else:
        value = next(row[name] for name in LABEL_FIELDS if name in row)
        is_list = isinstance(value, str) and re.match(r"""\s*\[\s*[-\d"'\]tf]""", value)
        values = [parsed(value, "the label") if is_list else value]
    if any(one is None or (isinstance(one, str) and one.strip() in ("", "-")) for one in values):
        raise UnusableRowError("no label")
    return values if columns else values[0]


@dataclass(frozen=True)
class Labels:
    problem: Problem
    names: tuple[str, ...]
    """Of the model's outputs."""
    multi_hot: bool | None = None

    def target(self, given: Any) -> np.ndarray:
        """What the model is to give for a row with this label."""
        if self.problem == "single_label":
            if isinstance(given, list) and len(given) != 1:
                raise BrokenRowError(f"the row has {len(given)} labels; set task.problem: multi_label")
            return np.array(self._index(given[0] if isinstance(given, list) else given))
        if self.problem == "regression":
            return self._vector(given if isinstance(given, list) else [given])
        if not isinstance(given, list):
            given = [given] if name_of(given) in self._indices else _parts(name_of(given))
        if not self._is_multi_hot(given):
            return np.isin(np.arange(len(self.names)), [*map(self._index, given)]).astype(np.float32)
        vector = self._vector([{"true": 1, "false": 0}.get(name_of(one), one) for one in given])
        if (vector == int(_UNLABELLED)).all():
            raise UnusableRowError("no label")
        if ((vector < 0) | (vector > 1)).any():
            raise BrokenRowError(
                "a label's value is outside 0 to 1; for any number, set task.problem: regression"
            )
        return vector

    @cached_property
    def _indices(self) -> dict[str, int]:
        """By name. Where the names are not numbers, a number is a place in their list."""
        by_name = {name_of(name): index for index, name in enumerate(self.names)}
        if any(map(_NUMBER.fullmatch, by_name)):
            return by_name
        return {str(index): index for index in range(len(self.names))} | by_name

    def _index(self, value: object) -> int:
        if (name := name_of(value)) in self._indices:
            return self._indices[name]
        if name == _UNLABELLED:
            raise UnusableRowError("no label")
        near = nearest(name, list(self.names))
        known = f"did you mean {near!r}?" if near else f"they are {_some(self.names)}."
        raise BrokenRowError(
            f"label {name!r:.60} is not one of the run's; {known} To add it, list them all in task.labels"
        )

    def _vector(self, values: list[Any]) -> np.ndarray:
        if len(values) != len(self.names):
            raise BrokenRowError(
                f"the label has {len(values)} value(s), and the model has {len(self.names)} output(s)"
            )
        with np.errstate(over="ignore"):
            vector = np.array([as_number(one, "the label") for one in values], np.float32)
        if not np.isfinite(vector).all():
            raise BrokenRowError("the label is too large for fp32; scale the labels down")
        return vector

    def _is_multi_hot(self, values: list[Any]) -> bool:
        if self.multi_hot is not None:
            return self.multi_hot
        if len(values) != len(self.names) or not _are_switches(map(name_of, values)):
            return False
        if len(values) <= 2:  # A longer list would name some label twice.
            raise BrokenRowError(
                f"{values} may list the row's labels, or give a 0 or 1 for each label; "
                "set task.multi_hot to false for the first, or true for the second"
            )
        return True


@dataclass
class Survey:
    """What the training files' labels are like."""

    declared: dict[str, None] = field(default_factory=dict)
    """The class names that files give beside their rows, in order."""
    seen: dict[str, str] = field(default_factory=dict)
    """Each value, up to a limit, and where it is first."""
    parts: dict[str, str] = field(default_factory=dict)
    """The same, where a value is taken to list several."""
    lengths: set[int] = field(default_factory=set)
    """Of the labels that are lists."""
    has_fraction: bool = False

    @classmethod
    def of(cls, data: DataConfig, encoder: Encoder, rows_needed: int | None = None) -> "Survey":
        survey, count = cls(), 0
        for place, row, names in _training_rows(data, encoder):
            survey.declared |= dict.fromkeys(names)
            try:
                with suppress(UnusableRowError):
                    survey._add(label_in(row), place)
                    count += 1
            except BrokenRowError as error:
                raise DataError(f"{place}: {error}") from None
            if count == rows_needed:
                break
        if not count:
            raise DataError("data.train has no row with a label")
        return survey

    def problem(self) -> Problem:
        if self.has_fraction and not self.declared:
            return "regression"
        if self.lengths:
            return "multi_label"
        for name, place in self.seen.items():
            parts = _SEPARATOR.split(name)
            if (
                len(parts) > 1
                and not self.declared
                and all(one in self.seen or one.isdecimal() for one in parts)
            ):
                raise DataError(
                    f"{place}: label {name!r:.60} may be one class or several; set task.problem to "
                    "single_label or multi_label. If it is a number, write it with a decimal point"
                )
        return "single_label"

    def names(self, problem: Problem, multi_hot: bool | None) -> tuple[str, ...]:
        width = max(self.lengths, default=1)
        is_hot = len(self.lengths) == 1 and width > 2 and _are_switches(self.seen) and multi_hot is None
        if problem == "regression" and width == 1:
            return ("score",)
        if problem == "regression" or (problem == "multi_label" and (multi_hot or is_hot)):
            return tuple(map(str, range(width)))
        if self.declared:  # Any other value must then be one of these, or its number.
            return tuple(self.declared)
        seen = self.parts if problem == "multi_label" and not self.lengths else self.seen
        _refuse_doubtful(seen)
        are_numbers = all(map(_NUMBER.fullmatch, seen))
        return tuple(sorted(seen, key=float) if are_numbers else sorted(seen))

    def _add(self, label: Any, place: str) -> None:
        if isinstance(label, list):
            self.lengths.add(len(label))
        for name in map(name_of, label if isinstance(label, list) else [label]):
            self.has_fraction |= bool(_NUMBER.fullmatch(name)) and bool(float(name) % 1)
            if len(self.seen) <= _MOST_FOUND:
                self.seen.setdefault(name, place)
            for part in _parts(name) if len(self.parts) <= _MOST_FOUND else ():
                self.parts.setdefault(part, place)


def _parts(name: str) -> list[str]:
    return [part for part in _SEPARATOR.split(name) if part]


def _refuse_doubtful(seen: dict[str, str]) -> None:
    if len(seen) > _MOST_FOUND:
        raise DataError(
            f"data.train has over {_MOST_FOUND:,} different labels, such as {_some([*seen])}; "
            "list classes in task.labels, or for amounts set task.problem: regression"
        )
    if _UNLABELLED in seen and "0" in seen:
        raise DataError(
            f"{seen[_UNLABELLED]}: label -1 may be a class, or mark a row that has none; list the classes in "
            "task.labels, with or without it"
        )
    first: dict[str, str] = {}
    for name, place in seen.items():
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        if plain in _MISSING:
            raise DataError(
                f"{place}: label {name!r} may be a class, or mark a row that has none; leave such labels "
                "empty, or list the classes in task.labels"
            )
        if (other := first.setdefault(plain, name)) != name:
            how = "case" if name.casefold() == other.casefold() else "how they are typed"
            raise DataError(
                f"{place}: labels {name!r:.60} and {other!r:.60} differ only in {how}; spell them alike, "
                "or list both in task.labels"
            )


def _training_rows(data: DataConfig, encoder: Encoder) -> Iterator[tuple[str, Row, list[str]]]:
    """Each row, after its place, and before the class names of its file."""
    for one in data.train_sets:
        for file in find_files(one.files, label_of("train", one.name))[0]:
            with Part(file).open(data, Fields.of(encoder, data, one)) as source:
                for count, (number, row, _) in enumerate(read_rows(source)):
                    names = [] if count else [source.class_names.get(name, []) for name in LABEL_FIELDS]
                    yield f"{file.location} {source.unit} {number}", row, next(filter(None, names), [])


def _are_switches(names: Iterable[str]) -> bool:
    return set(names) <= {"0", "1", "true", "false"}


def _some(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:8]) + (" and more" if len(names) > 8 else "")
