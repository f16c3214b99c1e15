"""Parquet and Arrow. Only the task's columns are decoded, so the others may hold anything."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from elastic.data.readers.class_names import with_class_names
from elastic.data.readers.expansion import BATCH_BYTES, RowGroups, Tally
from elastic.data.readers.fields import FieldError, Matches
from elastic.data.readers.nested import json_converter
from elastic.data.readers.source import NumberedRow, Source
from elastic.data.readers.spans import FileSpan, even_spans, sized_spans

_ROW_BYTES = 1024
"""About what a row costs as Python objects, beside its content."""


def read_parquet(source: Source) -> Iterator[NumberedRow]:
    with _seekable(source, "Parquet") as stream:
        # Without a buffer size, a whole row group's column would be read at once.
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        if not file.metadata.num_rows:
            return
        matches = _matches(source, file.schema_arrow.names)
        names, tally = list(matches.fields), Tally(source)
        groups = RowGroups(source, stream, file.metadata, names)
        batches = (
            batch
            for number in _wanted(source, file.num_row_groups)
            if file.metadata.row_group(number).num_rows
            for batch in file.iter_batches(
                groups.rows_at_once(number, tally), [number], names, use_threads=False
            )
        )
        yield from with_class_names(
            source, file.schema_arrow, matches, _rows(source, batches, matches, tally)
        )


def read_arrow(source: Source) -> Iterator[NumberedRow]:
    """Both the file form (Feather) and the stream form, which `datasets` writes."""
    is_file = source.span is not None or _is_arrow_file(source)
    with _seekable(source, "Arrow") as stream:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream, options=options)
        batches = map(reader.get_batch, _wanted(source, reader.num_record_batches)) if is_file else reader
        matches = _matches(source, reader.schema.names)
        rows = _rows(source, batches, matches, Tally(source))
        yield from with_class_names(source, reader.schema, matches, rows)


def parquet_spans(source: Source, part_bytes: int) -> list[FileSpan]:
    with _seekable(source, "Parquet") as stream:
        metadata = pq.read_metadata(stream)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    sizes = [sum(one.column(n).total_compressed_size for n in range(one.num_columns)) for one in groups]
    return sized_spans("parquet", sizes, source.file.size, part_bytes)


def arrow_spans(source: Source, part_bytes: int) -> list[FileSpan]:
    """The stream form has no index of its batches, so it is not cut."""
    if not _is_arrow_file(source):
        return []
    with _seekable(source, "Arrow") as stream:
        return even_spans("arrow", pa.ipc.open_file(stream).num_record_batches, source.file.size, part_bytes)


def _is_arrow_file(source: Source) -> bool:
    return source.head.startswith(b"ARROW1")


def _wanted(source: Source, count: int) -> range:
    return range(source.span.start, source.span.stop) if source.span else range(count)


@contextmanager
def _seekable(source: Source, form: str) -> Iterator[BinaryIO]:
    source.unit = "row"
    try:
        if source.compression:
            with tempfile.TemporaryFile() as unpacked:
                with source.open() as stream:
                    shutil.copyfileobj(stream, unpacked, 1 << 20)
                unpacked.seek(0)
                yield unpacked
        else:
            source.raw.seek(0)
            yield source.raw
    except MemoryError as error:
        raise source.error(None, "is damaged, or has a batch too large for memory; write it again") from error
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise source.error(None, f"not a whole {form} file ({cause}); copy or write it again") from error


def _matches(source: Source, columns: list[str]) -> Matches:
    try:
        return source.fields.matches(columns)
    except FieldError as error:
        raise source.error(None, str(error)) from None


def _rows(
    source: Source, batches: Iterable[pa.RecordBatch], matches: Matches, tally: Tally
) -> Iterator[NumberedRow]:
    names, done = list(matches.fields), 0
    for whole in batches:
        batch = whole.select(names)
        for column in batch.columns:
            _check_structure(column)
        sizes = tally.add(batch)
        # Python's objects are made a few megabytes at a time, however large the batch.
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes + _ROW_BYTES) // BATCH_BYTES)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), batch.num_rows]):
            columns = [_values(source, column, done + 1) for column in batch[start:stop].columns]
            for size, *values in zip(sizes[start:stop].tolist(), *columns, strict=True):
                done += 1
                yield done, matches.fill(dict(zip(names, values, strict=True))), size
    source.count = done


def _check_structure(column: pa.Array) -> None:
    """Arrow trusts a file's offsets, so damaged ones would crash. Bad UTF-8 is named by row later."""
    as_bytes = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}.get(column.type)
    (column.view(as_bytes) if as_bytes else column).validate(full=True)


def _values(source: Source, column: pa.Array, first: int) -> list[Any]:
    """Some writers store text as binary, which is read as UTF-8."""
    convert = json_converter(column.type, source.notes) if source.fields.reads_json else None
    try:
        values = [value.decode() if type(value) is bytes else value for value in column.to_pylist()]
        return [None if value is None else convert(value) for value in values] if convert else values
    except (ValueError, OverflowError, RecursionError) as error:
        if len(column) > 1:
            return [_values(source, column.slice(n, 1), first + n)[0] for n in range(len(column))]
        cause = (
            "not valid UTF-8 text" if isinstance(error, UnicodeError) else f"cannot be read ({error!s:.100})"
        )
        raise source.error(first, f"{cause}; mend or remove the row") from None
