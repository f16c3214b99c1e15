"""Tables that `datasets` wrote hold a class as its number, and keep the names in their schema."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from elastic.data.readers.fields import Matches
from elastic.data.readers.source import NumberedRow, Source


def with_class_names(
    source: Source, schema: pa.Schema, matches: Matches, rows: Iterator[NumberedRow]
) -> Iterator[NumberedRow]:
    """The rows with each class as its name, if the encoder wants that. -1 is how `datasets` says none."""
    named = _names_by_column(schema) if source.fields.reads_class_names else {}
    source.class_names = {field: named[column] for column, field in matches.fields.items() if column in named}
    if not source.class_names:
        return rows

    def name(value: Any, names: Sequence[str], number: int) -> Any:
        if isinstance(value, list):
            return [name(one, names, number) for one in value]
        if type(value) is int and not -1 <= value < len(names):
            raise source.error(number, f"it has class {value}, but the file names only {len(names)} classes")
        return value if type(value) is not int else None if value == -1 else names[value]

    def converted(number: int, row: Any, size: int) -> NumberedRow:
        own = source.class_names.keys() & row.keys()
        return (
            number,
            row | {field: name(row[field], source.class_names[field], number) for field in own},
            size,
        )

    return (converted(*row) for row in rows)


def _names_by_column(schema: pa.Schema) -> dict[str, list[str]]:
    found = {}
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
                found[column] = [str(one) for one in inner["names"]]
    return found
