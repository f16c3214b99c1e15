"""Reading a set through its index, from a disk or a bucket alike."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from operator import itemgetter

import numpy as np
import xxhash

from elastic.data.ahead import read_ahead
from elastic.data.documents import Document
from elastic.data.shards.fields import unpack_fields
from elastic.data.shards.index import Extent, Index
from elastic.data.shards.pages import Column, PagedFile, PagedWriter
from elastic.data.shards.records import StoreSummary, TableRecord, read_record
from elastic.data.shards.shard import HAS_BOUNDARIES, HAS_FIELDS, HAS_LOSS_MASK, RAGGED
from elastic.data.store import Table, TokenStore
from elastic.runs.storage import Folder

TABLES = "tables"
_TOKENS_AT_ONCE = 1 << 22


class ShardedStore(TokenStore):
    def __init__(self, home: Folder, summary: StoreSummary, files: Sequence[str] = ()) -> None:
        """`home` is the set's own folder, in that of all token stores."""
        self._home, self._folder = home, home.parent
        self._index = Index(self._folder, summary.index, summary.extents)
        self._token_type, self._has_loss_masks = summary.token_type, summary.has_loss_masks
        self._length, self._files = summary.documents, files
        self.token_count, self.size = summary.tokens, summary.size
        self.is_remote = home.local_path is None

    def __len__(self) -> int:
        return self._length

    def document(self, index: int) -> Document:
        extent, place = self._locate(index)
        records, columns = self._records(extent, range(place, place + 1)), self._columns(extent)
        tokens, boundaries, rest = (columns[name].read(*records[name].tolist()) for name in RAGGED)
        flags = records["flags"][0]
        mask, fields = np.split(rest, [len(tokens) if flags & HAS_LOSS_MASK else 0])
        return Document(
            tokens.astype(np.int64),
            boundaries.astype(np.int64) if flags & HAS_BOUNDARIES else None,
            mask.astype(bool) if flags & HAS_LOSS_MASK else None,
            fields=unpack_fields(fields) if flags & HAS_FIELDS else {},
        )

    def window(self, start: int, stop: int) -> np.ndarray:
        runs = [self._columns(one)["tokens"].read(*span) for one, *span in self._spans(start, stop)]
        return np.concatenate([np.empty(0, np.int64), *runs], dtype=np.int64)

    def mask_window(self, start: int, stop: int) -> np.ndarray | None:
        if not self._has_loss_masks:
            return None
        masks = [np.empty(0, bool)]
        for extent, first, last in self._spans(start, stop):
            columns, mask = self._columns(extent), np.ones(last - first, bool)
            lowest, highest = (self._record_at(extent, token) for token in (first, last - 1))
            for record, following in pairwise(columns["records"].read(lowest, highest + 2)):
                if record["flags"] & HAS_LOSS_MASK:
                    begin, end = max(first, int(record["tokens"])), min(last, int(following["tokens"]))
                    shift = int(record["loss_masks"] - record["tokens"])
                    mask[begin - first : end - first] = columns["loss_masks"].read(begin + shift, end + shift)
            masks.append(mask)
        return np.concatenate(masks)

    def documents_in(self, start: int, stop: int) -> range:
        return range(self._document_at(int(start)), self._document_at(int(stop) - 1) + 1)

    def source(self, index: int) -> tuple[str, int]:
        extent, place = self._locate(index)
        record = self._records(extent, range(place, place + 1))[0]
        file, row = extent.files_before + int(record["file"]), extent.rows_before + int(record["row"])
        return self._files[file], row

    def iter_lengths(self) -> Iterator[np.ndarray]:
        for records in read_ahead(lambda piece: self._records(*piece), self._pieces(), self.is_remote):
            yield np.diff(records["tokens"])

    def table(self, name: str, build: Callable[[], Iterable[np.ndarray]]) -> Table:
        pointer = f"{TABLES}/{xxhash.xxh3_128_hexdigest(f'{self._index.name} {name}'.encode())}.json"
        record = read_record(TableRecord, self._home, pointer)
        if record is None:
            with PagedWriter({"values": "<i8"}) as writer:
                for values in build():
                    writer.append("values", values)
                record = TableRecord(name=writer.commit(self._folder)[0], length=writer.lengths["values"])
            record.write(self._home, pointer)
        return Column(PagedFile(self._folder, record.name), np.dtype("<i8"), 0, record.length)

    def fingerprint(self, on_tokens: Callable[[int], None] = lambda done: None) -> str:
        """Of the documents alone, wherever the shards end. Stored runs hold it, so it can never change.

        It hashes each column of the whole set from end to end, which takes one pass over the shards.
        """
        values = {name: xxhash.xxh3_128() for name in RAGGED}
        offsets = {name: xxhash.xxh3_128(bytes(8)) for name in RAGGED}
        flags, totals = xxhash.xxh3_128(), dict.fromkeys(RAGGED, 0)
        for records, runs in read_ahead(self._read_piece, self._pieces(), self.is_remote):
            for name, run in zip(RAGGED, runs, strict=True):
                values[name].update(run.data)
                offsets[name].update((records[name][1:] - records[name][0] + totals[name]).tobytes())
                totals[name] += len(run)
            flags.update(records["flags"][:-1].tobytes())
            on_tokens(totals["tokens"])
        hashes = (*values.values(), *offsets.values(), flags)
        return xxhash.xxh3_128_hexdigest(b"".join(one.digest() for one in hashes))

    def _columns(self, extent: Extent) -> dict[str, Column]:
        return extent.shard.columns(self._folder, self._token_type)

    def _locate(self, index: int) -> tuple[Extent, int]:
        if not 0 <= index < self._length:
            raise IndexError(f"document {index} of {self._length}")
        number, place = self._index.find("documents", int(index))
        return self._index[number], place

    def _records(self, extent: Extent, places: range) -> np.ndarray:
        """Those of these documents of the extent, and the one after."""
        first = extent.first_document
        records = self._columns(extent)["records"].read(first + places.start, first + places.stop + 1).copy()
        records["tokens"] = records["tokens"].clip(extent.first_token, extent.first_token + extent.tokens)
        return records

    def _document_at(self, token: int) -> int:
        if not 0 <= token < self.token_count:
            return -1 if token < 0 else self._length
        number, place = self._index.find("tokens", token)
        extent = self._index[number]
        record = self._record_at(extent, extent.first_token + place)
        return self._index.before("documents", number) + record - extent.first_document

    def _record_at(self, extent: Extent, token: int) -> int:
        """Both count from the start of the shard."""
        records, first = self._columns(extent)["records"], extent.first_document
        return bisect_right(records, token, first, first + extent.documents, key=itemgetter("tokens")) - 1

    def _spans(self, start: int, stop: int) -> Iterator[tuple[Extent, int, int]]:
        """Each extent that a window touches, and the window's range in its shard's tokens."""
        start, stop = int(start), int(stop)
        if not 0 <= start <= stop <= self.token_count:
            raise IndexError(f"tokens {start} to {stop} of {self.token_count}")
        number, place = self._index.find("tokens", start)
        while start < stop:
            extent = self._index[number]
            first, count = extent.first_token + place, min(extent.tokens - place, stop - start)
            yield extent, first, first + count
            number, place, start = number + 1, 0, start + count

    def _pieces(self) -> Iterator[tuple[Extent, range]]:
        """The whole set, in stretches that fit in memory."""
        for extent in self._index:
            step = max(1, extent.documents * _TOKENS_AT_ONCE // extent.tokens)
            for start in range(0, extent.documents, step):
                yield extent, range(start, min(start + step, extent.documents))

    def _read_piece(self, piece: tuple[Extent, range]) -> tuple[np.ndarray, list[np.ndarray]]:
        records, columns = self._records(*piece), self._columns(piece[0])
        return records, [columns[name].read(int(records[name][0]), int(records[name][-1])) for name in RAGGED]
