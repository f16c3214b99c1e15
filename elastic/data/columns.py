"""An array of any length as an Arrow file: written as a stream, and read at any offset in O(1).

Every record batch but the last has the same number of rows, so an offset gives its batch by division.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import DTypeLike

CHUNK_ROWS = 1 << 20


class ColumnWriter:
    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self.length = 0
        self.values_hash = xxhash.xxh3_128()
        self._chunk = np.empty(CHUNK_ROWS, dtype)
        self._filled = 0
        self._schema = pa.schema([(path.stem, pa.from_numpy_dtype(self._chunk.dtype))])
        self._file = pa.OSFile(str(path), "wb")
        self._writer = pa.ipc.new_file(self._file, self._schema)

    def append(self, values: np.ndarray) -> None:
        self.length += len(values)
        while len(values):
            count = min(len(values), len(self._chunk) - self._filled)
            self._chunk[self._filled : self._filled + count] = values[:count]
            self._filled += count
            values = values[count:]
            if self._filled == len(self._chunk):
                self._write_chunk()

    def close(self) -> None:
        if self._filled:
            self._write_chunk()
        self._writer.close()
        os.fsync(self._file.fileno())
        self._file.close()

    def _write_chunk(self) -> None:
        values = self._chunk[: self._filled]
        self.values_hash.update(values.data)
        # pa.array would import pandas, which takes longer than preparing a small corpus.
        array = pa.Array.from_buffers(self._schema[0].type, len(values), [None, pa.py_buffer(values)])
        self._writer.write_batch(pa.RecordBatch.from_arrays([array], schema=self._schema))
        self._filled = 0


class Column:
    """Memory-mapped for random reads. Unmapped, it holds one batch at a time, which suits a single pass."""

    def __init__(self, path: Path, dtype: DTypeLike, *, mapped: bool = True) -> None:
        self._reader = pa.ipc.open_file(pa.memory_map(str(path)) if mapped else pa.OSFile(str(path)))
        self._dtype = np.dtype(dtype)
        self._batches: int = self._reader.num_record_batches
        self._recent = (-1, np.empty(0, dtype))
        self._rows = len(self._chunk(0)) if self._batches else 1
        self._length = self._batches and (self._batches - 1) * self._rows + len(
            self._chunk(self._batches - 1)
        )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._length:
            raise IndexError(f"row {index} of {self._length}")
        number, offset = divmod(index, self._rows)
        return int(self._chunk(number)[offset])

    def pieces(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Read-only views that together hold rows `start` to `stop`."""
        if not 0 <= start <= stop <= self._length:
            raise IndexError(f"rows {start} to {stop} of {self._length}")
        while start < stop:
            number, offset = divmod(start, self._rows)
            piece = self._chunk(number)[offset : offset + stop - start]
            start += len(piece)
            yield piece

    def read(self, start: int, stop: int, dtype: DTypeLike = np.int64) -> np.ndarray:
        """A copy of rows `start` to `stop`."""
        return np.concatenate([np.empty(0, dtype), *self.pieces(start, stop)], dtype=dtype, casting="unsafe")

    def _chunk(self, number: int) -> np.ndarray:
        recent, values = self._recent
        if recent != number:
            array = self._reader.get_batch(number).column(0)
            values = np.frombuffer(array.buffers()[1], self._dtype, len(array))
            self._recent = (number, values)
        return values
