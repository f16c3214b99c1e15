"""What `<storage>/.tokens` says of its shards and sets. Each record is written last, and is the commit.

    pages/<content>          shards, indexes and tasks' tables
    shards/<key>.json        the shard that these bytes of data give, read and tokenised this way
    <key>/manifest.json      the set that these files give: one store, or the two of a split

A key is a hash of all that went into the thing, so runs share whatever they have in common. Every record
carries a checksum of itself.
"""

import json
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from pydantic import BaseModel

from elastic.data.shards.shard import TokenShard
from elastic.errors import NewerFormatError
from elastic.runs.formats import checksum_of
from elastic.runs.storage import Folder

FORMAT = 2
"""Format 1 kept each store whole, as Arrow files in the set's folder."""
SET_RECORD, SHARDS = "manifest.json", "shards"
MOST_NOTES = 20


class Findings(BaseModel):
    """What reading found beside the documents."""

    unusable: dict[str, int] = {}
    cut: dict[str, int] = {}
    warnings: dict[str, int] = {}
    examples: dict[str, tuple[int, str, int]] = {}
    """The first row that each of those counts: its file's number, `line` or `row`, and its own number."""
    notes: list[tuple[int, str]] = []
    """By the number of the file, since tokens outlive their files' names."""
    more_notes: int = 0
    largest_token: int = 0

    def note(self, file: int, notes: Iterable[str]) -> None:
        for note in notes:
            if len(self.notes) < MOST_NOTES:
                self.notes.append((file, note))
            else:
                self.more_notes += 1

    def add(self, other: "Findings", files_before: int, rows_before: int) -> None:
        self.unusable = dict(Counter(self.unusable) + Counter(other.unusable))
        self.cut = dict(Counter(self.cut) + Counter(other.cut))
        self.warnings = dict(Counter(self.warnings) + Counter(other.warnings))
        for text, (file, unit, number) in other.examples.items():
            self.examples.setdefault(text, (files_before + file, unit, rows_before + number))
        for file, note in other.notes:
            self.note(files_before + file, [note])
        self.more_notes += other.more_notes
        self.largest_token = max(self.largest_token, other.largest_token)


class Record(BaseModel):
    format: int = FORMAT

    def write(self, folder: Folder, name: str, *, durable: bool = True) -> None:
        fields = self.model_dump(mode="json")
        folder.write(name, json.dumps(fields | {"checksum": checksum_of(fields)}).encode(), durable=durable)


class TableRecord(Record):
    name: str
    length: int


class ShardRecord(Record):
    shard: TokenShard
    size: int
    findings: Findings
    has_rows: list[bool]
    """For each of its files."""
    count: int
    """The lines or rows that it spans, if it is a part of a larger file."""


class StoreSummary(BaseModel):
    fingerprint: str
    """Of the documents alone: the same from any file, form or tokenizer that gives these tokens."""
    documents: int
    tokens: int
    token_type: str
    index: str = ""
    extents: int = 0
    size: int = 0
    """Its share of its shards' bytes."""
    has_loss_masks: bool = False


class ArrowFile(BaseModel):
    size: int
    checksum: str


class SetRecord(Record):
    stores: dict[str, StoreSummary]
    findings: Findings
    files: dict[str, ArrowFile] = {}
    """Only in format 1."""

    @property
    def size(self) -> int:
        return sum(one.size for one in self.stores.values())


R = TypeVar("R", bound=Record)


def read_record(kind: type[R], folder: Folder, name: str) -> R | None:
    """None if it was never written, or is damaged: either way, it can be made again."""
    try:
        stored = json.loads(folder.read(name))
        if stored["format"] > FORMAT:
            raise NewerFormatError(f"{folder / name} is from a later release; upgrade elastic")
        is_format_1 = stored["format"] == 1 and "checksum" not in stored
        if not is_format_1 and stored.pop("checksum") != checksum_of(stored):
            return None
        return kind.model_validate(stored)
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        return None
