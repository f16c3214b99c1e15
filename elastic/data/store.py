"""The token store: documents with their boundaries, loss masks and source rows, in Arrow files."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from elastic.data.columns import Column
from elastic.data.documents import Document

RAGGED = {"tokens": "token_offsets", "boundaries": "boundary_offsets", "loss_masks": "loss_mask_offsets"}
"""Columns with a run of values for each document, and the column that says where each run starts."""
PER_DOCUMENT = ("flags", "source_files", "source_rows")
HAS_BOUNDARIES, HAS_LOSS_MASK = 1, 2


def column_types(token_type: str) -> dict[str, str]:
    """Each column is the file `<name>.arrow`."""
    return {
        "tokens": token_type,
        "boundaries": "uint32",
        "loss_masks": "uint8",
        **dict.fromkeys(RAGGED.values(), "int64"),
        "flags": "uint8",
        "source_files": "uint32",
        "source_rows": "int64",
    }


class TokenStore:
    """A store on a local or shared disk. Opening it maps the files and reads none of the corpus."""

    def __init__(
        self, path: Path, token_type: str, files: Sequence[str] = (), *, mapped: bool = True
    ) -> None:
        self.path = path
        self.token_type = token_type
        self.files = files
        self.columns = {
            name: Column(path / f"{name}.arrow", dtype, mapped=mapped)
            for name, dtype in column_types(token_type).items()
        }
        self._offsets = self.columns["token_offsets"]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def token_count(self) -> int:
        return len(self.columns["tokens"])

    @property
    def size(self) -> int:
        """Bytes on disk."""
        return sum((self.path / f"{name}.arrow").stat().st_size for name in self.columns)

    def document(self, index: int) -> Document:
        """Tokens and boundaries are int64, and the mask is bool."""
        index = int(index)
        flags = self.columns["flags"][index]
        return Document(
            self._run("tokens", index),
            self._run("boundaries", index) if flags & HAS_BOUNDARIES else None,
            self._run("loss_masks", index).astype(bool) if flags & HAS_LOSS_MASK else None,
        )

    def lengths(self) -> np.ndarray:
        """The number of tokens in every document. Unlike the other methods, it is O(documents)."""
        return np.diff(self._offsets.read(0, len(self._offsets)))

    def window(self, start: int, stop: int) -> np.ndarray:
        """Tokens `start` to `stop` of all the documents laid end to end, as int64."""
        return self.columns["tokens"].read(int(start), int(stop))

    def documents_in(self, start: int, stop: int) -> range:
        """The documents that a window touches."""
        return range(bisect_right(self._offsets, start) - 1, bisect_left(self._offsets, stop))

    def source(self, index: int) -> tuple[str, int]:
        """The document's file, and its line there; in a file with no lines, its row. Both count from 1."""
        return self.files[self.columns["source_files"][int(index)]], self.columns["source_rows"][int(index)]

    def _run(self, name: str, index: int) -> np.ndarray:
        offsets = self.columns[RAGGED[name]]
        return self.columns[name].read(offsets[index], offsets[index + 1])
