"""Finding the columns that a task needs among those that a file has."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from elastic.data.documents import Row

Match = dict[str, str]
"""The file's column for each field of one of the encoder's sets."""


class FieldError(Exception):
    """The reader adds the file and the row."""


def _plain(name: str) -> str:
    return name.strip().strip("\ufeff\u200b").casefold()


class Fields:
    """An encoder's sets of fields. The files call its `text_field` by the name `text_column`."""

    def __init__(
        self, sets: Sequence[Sequence[str]], text_field: str, text_column: str | None = None
    ) -> None:
        self.sets = [
            {field: text_column if text_column and field == text_field else field for field in fields}
            for fields in sets
        ]
        alone = [fields[0] for fields in sets if len(fields) == 1]
        self.bare = text_field if text_field in alone else next(iter(alone), None)
        """The field that a value with no name fills: a line of text, or a string in a JSON array."""
        self._text_sets = [fields for fields in self.sets if text_field in fields]
        self._known: dict[tuple[str, ...], list[Match]] = {}

    def matches(self, columns: Iterable[str]) -> list[Match]:
        """Every set that the columns can fill, best first. Raises FieldError if there is none."""
        names = tuple(columns)
        if names not in self._known:
            if len(self._known) > 1000:
                self._known.clear()
            self._known[names] = self._match(names)
        return self._known[names]

    def fit(self, columns: Sequence[str]) -> bool:
        present = set(map(_plain, columns))
        return any(all(_plain(column) in present for column in fields.values()) for fields in self.sets)

    @staticmethod
    def fill(matches: Sequence[Match], record: Mapping[str, Any]) -> Row:
        """The best set with no null in it. Tables give every row every column, so nulls mark the unused."""
        if len(matches) > 1:
            whole = [match for match in matches if all(record[name] is not None for name in match.values())]
            matches = whole or matches
        return {field: record[column] for field, column in matches[0].items()}

    def missing(self, columns: Sequence[str]) -> str:
        shown = self._text_sets[-1:] or self.sets
        wanted = " or ".join(" with ".join(f'"{name}"' for name in fields.values()) for fields in shown)
        found = ", ".join(f'"{name[:40]}"' for name in columns[:12]) or "none"
        fix = "set data.text_field" if self._text_sets else "rename the columns"
        return f"no field {wanted} (found {found}); {fix}"

    def _match(self, columns: tuple[str, ...]) -> list[Match]:
        matches = []
        for fields in self.sets:
            found = {
                field: [name for name in columns if name == wanted]
                or [name for name in columns if _plain(name) == _plain(wanted)]
                for field, wanted in fields.items()
            }
            if not all(found.values()):
                continue
            for field, names in found.items():
                if len(names) > 1:
                    raise FieldError(
                        f'both "{names[0]}" and "{names[1]}" could be "{fields[field]}"; rename one'
                    )
            matches.append({field: names[0] for field, names in found.items()})
        if not matches:
            raise FieldError(self.missing(columns))
        return matches
