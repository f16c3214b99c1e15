"""Finding the columns that a task needs among those that a file has."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from elastic.config.data import DataConfig, DataSet
from elastic.data.chat.shapes import PREFERENCES, SHAPES
from elastic.data.documents import Encoder, Row
from elastic.errors import ConfigError

Match = dict[str, str]
"""The file's column for each field of one of the encoder's sets."""

_SHAPES_OF_TASKS = {
    "dpo": PREFERENCES,
    "sft": SHAPES,
    "seq2seq": [["source", "target"], ["translation"]],
    "causal_lm": [["text"], ["input_ids"]],
    "bert": [["sentences"]],
    "cocondenser": [["spans"]],
}
_SETS_SHOWN = 3


class FieldError(Exception):
    """The reader adds the file and the row."""


def _plain(name: str) -> str:
    return name.strip().strip("\ufeff\u200b").casefold()


def task_that_reads(columns: Iterable[str]) -> str | None:
    present = set(map(_plain, columns))
    return next((task for task, sets in _SHAPES_OF_TASKS.items() if any(map(present.issuperset, sets))), None)


class Fields:
    """An encoder's sets of fields, under the names that the files have for them.

    The files call `text_field` by the name `text_column`, and other fields by their names in `columns`.
    """

    def __init__(
        self,
        sets: Sequence[Sequence[str]],
        text_field: str,
        text_column: str | None = None,
        *,
        optional: Sequence[str] = (),
        columns: Mapping[str, str | None] = {},
        reads_json: bool = False,
        reads_class_names: bool = False,
    ) -> None:
        known = list(dict.fromkeys([*(field for fields in sets for field in fields), *optional]))
        _check_columns(columns, known)
        self.renamed = {field: column for field, column in columns.items() if column}
        taken = set(map(_plain, self.renamed.values()))
        names = {field: field for field in known if field not in columns and _plain(field) not in taken}
        names |= ({text_field: text_column} if text_column else {}) | self.renamed
        usable = [fields for fields in sets if names.keys() >= set(fields)]
        if not usable:
            raise ConfigError("data.columns leaves the task no column to read")
        # What the user names goes before what happens to be there.
        usable.sort(key=lambda fields: -len(self.renamed.keys() & set(fields)))
        self.sets = [{field: names[field] for field in fields} for fields in usable]
        self.optional = {field: names[field] for field in optional if field in names}
        self.reads_json = reads_json
        """Whether a table's nested values are wanted as JSON would give them."""
        self.reads_class_names = reads_class_names
        """Whether a class is wanted by its name, where a table holds its number and has the names."""
        alone = [fields[0] for fields in usable if len(fields) == 1]
        self.bare = text_field if text_field in alone else next(iter(alone), None)
        """The field that a value with no name fills: a line of text, or a string in a JSON array."""
        self._text_sets = [fields for fields in self.sets if [*fields] == [text_field]]
        self._known: dict[tuple[str, ...], Matches] = {}

    @classmethod
    def of(cls, encoder: Encoder, data: DataConfig, data_set: DataSet) -> "Fields":
        return cls(
            encoder.fields,
            data.text_field,
            data_set.text_field,
            optional=getattr(encoder, "optional_fields", ()),
            columns=data.columns if data_set.columns is None else data_set.columns,
            reads_json=getattr(encoder, "reads_json", False),
            reads_class_names=getattr(encoder, "reads_class_names", False),
        )

    @property
    def settings(self) -> object:
        """All that decides which values a row gets."""
        return [self.sets, self.optional, self.reads_json, *["class names"] * self.reads_class_names]

    def matches(self, columns: Iterable[str]) -> "Matches":
        """Every set that the columns can fill. Raises FieldError if there is none."""
        names = tuple(columns)
        if names not in self._known:
            if len(self._known) > 1000:
                self._known.clear()
            self._known[names] = self._match(names)
        return self._known[names]

    def fit(self, columns: Sequence[str]) -> bool:
        present = set(map(_plain, columns))
        return any(all(_plain(column) in present for column in fields.values()) for fields in self.sets)

    def missing(self, columns: Sequence[str]) -> str:
        named = [fields for fields in self.sets[:1] if self.renamed.keys() & fields.keys()]
        simplest = [fields for fields in self.sets if len(fields) <= 2] or self.sets
        shown = named or self._text_sets[-1:] or simplest[:_SETS_SHOWN]
        wanted = " or ".join(" with ".join(f'"{name}"' for name in fields.values()) for fields in shown)
        found = ", ".join(f'"{name[:40]}"' for name in columns[:12]) or "none"
        if named:
            return f"no field {wanted} (found {found}); correct data.columns"
        if self._text_sets:
            fix = "set data.text_field"
        else:
            example = ["question", "answer"] if "messages" in simplest[0] else simplest[0]
            pairs = ", ".join(f"{field}: COLUMN" for field in example)
            fix = f"name the columns in data.columns, as in {{{pairs}}}"
        task = task_that_reads(columns)
        if task and not (task == "causal_lm" and any("text" in fields for fields in self.sets)):
            fix = f"these look like rows for task {task}, so set task.type: {task}; or else {fix}"
        return f"no field {wanted} (found {found}); {fix}"

    def _match(self, columns: tuple[str, ...]) -> "Matches":
        def candidates(wanted: str) -> list[str]:
            exact = [name for name in columns if name == wanted]
            return exact or [name for name in columns if _plain(name) == _plain(wanted)]

        def only(wanted: str) -> str:
            names = candidates(wanted)
            if len(names) > 1:
                raise FieldError(f'both "{names[0]}" and "{names[1]}" could be "{wanted}"; rename one')
            return names[0]

        sets = [
            {field: only(wanted) for field, wanted in fields.items()}
            for fields in self.sets
            if all(map(candidates, fields.values()))
        ]
        if not sets:
            raise FieldError(self.missing(columns))
        optional = {field: only(wanted) for field, wanted in self.optional.items() if candidates(wanted)}
        return Matches(sets, optional, (None, "", []) if self.reads_json else (None,))


@dataclass(frozen=True)
class Matches:
    """How the records that have certain columns become rows."""

    sets: list[Match]
    """Best first."""
    optional: Match
    blanks: tuple[object, ...]
    """Tables give every row every column, and these values mark the unused."""

    @cached_property
    def fields(self) -> dict[str, str]:
        """The field of each column that is read."""
        return {column: field for match in (*self.sets, self.optional) for field, column in match.items()}

    def fill(self, record: Mapping[str, Any]) -> Row:
        """The best set with no blank in it, and the optional fields that are not blank."""
        best = self.sets[0]
        if len(self.sets) > 1:
            whole = (
                one for one in self.sets if all(record[name] not in self.blanks for name in one.values())
            )
            best = next(whole, best)
        row = {field: record[column] for field, column in best.items()}
        for field, column in self.optional.items():
            if record[column] not in self.blanks:
                row[field] = record[column]
        return row


def _check_columns(columns: Mapping[str, str | None], known: Sequence[str]) -> None:
    for field, column in columns.items():
        if field not in known:
            reverse = f"write {column}: {field}" if column in known else f"its fields are {', '.join(known)}"
            raise ConfigError(
                f"data.columns: the task has no field {field}. Each key is a field, and "
                f"its value the files' column; {reverse}"
            )
