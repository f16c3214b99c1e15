"""Writing a token store, in memory that does not grow with the corpus."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from elastic.data.cache import StoreSummary
from elastic.data.columns import CHUNK_ROWS, ColumnWriter
from elastic.data.documents import Document
from elastic.data.store import HAS_BOUNDARIES, HAS_LOSS_MASK, PER_DOCUMENT, RAGGED, TokenStore, column_types


def token_type_for(largest_id: int) -> str:
    return "uint16" if largest_id < 1 << 16 else "uint32"


class StoreWriter:
    def __init__(self, path: Path, token_type: str) -> None:
        path.mkdir(parents=True)
        self.token_type = token_type
        self._columns = {
            name: ColumnWriter(path / f"{name}.arrow", dtype)
            for name, dtype in column_types(token_type).items()
        }
        for offsets in RAGGED.values():
            self._columns[offsets].append(np.zeros(1, np.int64))

    def add(self, documents: Sequence[Document], files: ArrayLike, rows: ArrayLike) -> None:
        """Append documents that come from these rows of these files, which go by their number in the set."""
        flags = np.zeros(len(documents), np.uint8)
        self._add_runs("tokens", [one.tokens for one in documents])
        flags[self._add_runs("boundaries", [one.boundaries for one in documents])] |= HAS_BOUNDARIES
        flags[self._add_runs("loss_masks", [one.loss_mask for one in documents])] |= HAS_LOSS_MASK
        self._columns["flags"].append(flags)
        self._columns["source_files"].append(np.broadcast_to(files, len(documents)))
        self._columns["source_rows"].append(np.asarray(rows))

    def copy(self, store: TokenStore, start: int, stop: int) -> None:
        """Append documents `start` to `stop` of another store."""
        for first in range(start, stop, CHUNK_ROWS):
            last = min(first + CHUNK_ROWS, stop)
            for name, offsets_name in RAGGED.items():
                values, offsets = self._columns[name], store.columns[offsets_name].read(first, last + 1)
                self._columns[offsets_name].append(offsets[1:] - offsets[0] + values.length)
                for piece in store.columns[name].pieces(int(offsets[0]), int(offsets[-1])):
                    values.append(piece)
            for name in PER_DOCUMENT:
                self._columns[name].append(store.columns[name].read(first, last))

    def close(self) -> StoreSummary:
        for column in self._columns.values():
            column.close()
        content = [self._columns[name].values_hash.digest() for name in (*RAGGED, *RAGGED.values(), "flags")]
        return StoreSummary(
            fingerprint=xxhash.xxh3_128_hexdigest(b"".join(content)),
            documents=self._columns["flags"].length,
            tokens=self._columns["tokens"].length,
            token_type=self.token_type,
        )

    def _add_runs(self, name: str, runs: Sequence[np.ndarray | None]) -> list[int]:
        """Returns the documents that have a run."""
        present = [number for number, run in enumerate(runs) if run is not None]
        arrays = [run for run in runs if run is not None]
        lengths = np.zeros(len(runs), np.int64)
        lengths[present] = list(map(len, arrays))
        self._columns[RAGGED[name]].append(self._columns[name].length + np.cumsum(lengths))
        if arrays:
            self._columns[name].append(np.concatenate(arrays))
        return present
