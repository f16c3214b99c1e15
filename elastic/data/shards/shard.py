"""A shard: the documents from one stretch of the data files, in one paged file."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike, DTypeLike

from elastic.data.documents import Document
from elastic.data.shards.fields import pack_fields
from elastic.data.shards.pages import Column, PagedFile, PagedWriter, columns_of
from elastic.runs.storage import Folder

RAGGED = ("tokens", "boundaries", "loss_masks")
"""The columns with a run of values for each document. That of `loss_masks` is its mask, then its fields."""
HAS_BOUNDARIES, HAS_LOSS_MASK, HAS_FIELDS = 1, 2, 4
_RECORD = np.dtype([*((name, "<i8") for name in RAGGED), ("flags", "u1"), ("file", "<u4"), ("row", "<i8")])
"""Where a document's runs start, and where it came from. One more after the last says where that ends."""


def token_type_for(largest_id: int) -> str:
    return "uint16" if largest_id < 1 << 16 else "uint32"


def _column_types(token_type: str) -> dict[str, DTypeLike]:
    return {
        "tokens": token_type,
        "boundaries": "<u4",
        "loss_masks": "u1",
        "records": _RECORD,
        "hashes": "<u8",
    }


class TokenShard(NamedTuple):
    """All that it takes to find any value in the file."""

    name: str
    documents: int
    tokens: int
    boundaries: int
    loss_masks: int

    def columns(self, folder: Folder, token_type: str) -> dict[str, Column]:
        lengths = (self.tokens, self.boundaries, self.loss_masks, self.documents + 1, self.documents)
        return columns_of(PagedFile(folder, self.name), _column_types(token_type), lengths)

    def size(self, folder: Folder, token_type: str) -> int:
        return sum(len(one) * one.dtype.itemsize for one in self.columns(folder, token_type).values())


NO_SHARD = TokenShard("", 0, 0, 0, 0)


def _mask_and_fields(document: Document) -> np.ndarray | None:
    if not document.fields:
        return document.loss_mask
    mask = () if document.loss_mask is None else document.loss_mask
    return np.concatenate([np.asarray(mask, np.uint8), pack_fields(document.fields)])


class ShardWriter(PagedWriter):
    def __init__(self, token_type: str) -> None:
        super().__init__(_column_types(token_type))

    def add(self, documents: Sequence[Document], files: ArrayLike, rows: ArrayLike) -> None:
        """Append documents from these rows of these files, which go by their number in the shard."""
        records = np.zeros(len(documents), _RECORD)
        records["file"], records["row"] = files, rows
        tokens = self._add_runs(records, "tokens", [one.tokens for one in documents], 0)
        self._add_runs(records, "boundaries", [one.boundaries for one in documents], HAS_BOUNDARIES)
        self._add_runs(records, "loss_masks", [*map(_mask_and_fields, documents)], 0)
        records["flags"][[one.loss_mask is not None for one in documents]] |= HAS_LOSS_MASK
        records["flags"][[bool(one.fields) for one in documents]] |= HAS_FIELDS
        self.append("records", records)
        # The default eval split goes by these.
        wide, starts = tokens.astype(np.uint32).data, (records["tokens"] - records["tokens"][0]).tolist()
        hashes = [
            xxhash.xxh3_64_intdigest(wide[start:stop]) for start, stop in pairwise([*starts, len(wide)])
        ]
        self.append("hashes", np.array(hashes, np.uint64))

    def close(self, folder: Folder) -> tuple[TokenShard, int]:
        """Store the shard. Returns it, and its size."""
        ends = [self.lengths[name] for name in RAGGED]
        self.append("records", np.array([(*ends, 0, 0, 0)], _RECORD))
        name, size = self.commit(folder)
        return TokenShard(name, self.lengths["hashes"], *ends), size

    def _add_runs(
        self, records: np.ndarray, column: str, runs: Sequence[np.ndarray | None], flag: int
    ) -> np.ndarray:
        present = [number for number, run in enumerate(runs) if run is not None]
        arrays = [run for run in runs if run is not None]
        lengths = np.zeros(len(runs), np.int64)
        lengths[present] = list(map(len, arrays))
        records[column] = self.lengths[column] + np.cumsum(lengths) - lengths
        records["flags"][present] |= flag
        values = np.concatenate(arrays) if arrays else np.empty(0)
        self.append(column, values)
        return values
