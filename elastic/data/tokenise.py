"""One pass over a set's files: read, encode, check and write, a batch at a time."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from elastic.config.data import DataConfig
from elastic.data.cache import Findings
from elastic.data.documents import Document, Encoder, Malformed, Row, Unusable
from elastic.data.files import DataFile
from elastic.data.readers.fields import Fields
from elastic.data.readers.formats import read_rows
from elastic.data.readers.source import Source
from elastic.data.writer import StoreWriter
from elastic.errors import DataError

_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 8192
_MOST_NOTES = 20


@dataclass
class _Batch:
    rows: list[Row] = field(default_factory=list)
    files: list[int] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    bytes_done: int = 0


@contextmanager
def _collecting_by_hand() -> Iterator[None]:
    """Rows pile up fast enough to set off full collections, each a walk over all that torch has imported."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@dataclass
class Tokeniser:
    files: Sequence[DataFile]
    config: DataConfig
    fields: Fields
    encoder: Encoder
    vocab_size: int
    findings: Findings = field(default_factory=Findings)
    _units: dict[int, str] = field(default_factory=dict)

    def write_to(self, writer: StoreWriter, on_bytes: Callable[[int], None]) -> Findings:
        # Tokenizers release the GIL, so reading and writing go on beside them. An encoder sees one thread.
        with _collecting_by_hand(), ThreadPoolExecutor(1, thread_name_prefix="encode") as thread:
            waiting: list[tuple[_Batch, Future[Sequence[Document | Unusable | Malformed]]]] = []

            def write_oldest() -> None:
                batch, results = waiting.pop(0)
                self._write(writer, batch, results.result())
                on_bytes(batch.bytes_done)
                del batch, results
                gc.collect(1)

            for batch in self._batches():
                waiting.append((batch, thread.submit(self.encoder.encode, batch.rows)))
                if len(waiting) > 1:
                    write_oldest()
            while waiting:
                write_oldest()
        return self.findings

    def _batches(self) -> Iterator[_Batch]:
        batch, size, earlier = _Batch(), 0, 0
        with_rows = set()
        for index, file in enumerate(self.files):
            with file.open() as raw:
                source = Source(file, raw, self.config, self.fields)
                number = 0
                for number, row, row_size in read_rows(source):
                    batch.rows.append(row)
                    batch.files.append(index)
                    batch.numbers.append(number)
                    size += row_size
                    if size >= _BATCH_BYTES or len(batch.rows) == _BATCH_ROWS:
                        self._units[index], batch.bytes_done = source.unit, earlier + raw.tell()
                        yield batch
                        batch, size = _Batch(), 0
            self._units[index] = source.unit
            earlier += file.size
            notes = source.notes if number else ["is empty"]
            room = _MOST_NOTES - len(self.findings.notes)
            self.findings.notes += [(index, note) for note in notes[:room]]
            self.findings.more_notes += len(notes[room:])
            if number:
                with_rows.add(file.pattern)
        # An empty shard among others is usual. A whole entry of the config that gives nothing is a mistake.
        for file in self.files:
            if file.pattern not in with_rows:
                raise DataError(f"{file.location}: is empty, with no row to read; fill it or leave it out")
        if batch.rows:
            batch.bytes_done = earlier
            yield batch

    def _write(
        self, writer: StoreWriter, batch: _Batch, results: Sequence[Document | Unusable | Malformed]
    ) -> None:
        if len(results) != len(batch.rows):
            raise DataError(
                f"{type(self.encoder).__name__} gave {len(results)} results for {len(batch.rows)} rows"
            )
        kept: list[int] = []
        documents: list[Document] = []
        unusable = Counter(self.findings.unusable)
        for place, result in enumerate(results):
            if isinstance(result, Document):
                if result.loss_mask is not None and len(result.loss_mask) != len(result.tokens):
                    raise self._error(batch, place, "the encoder's loss mask is not as long as its tokens")
                if len(result.tokens):
                    kept.append(place)
                    documents.append(result)
                else:
                    unusable["no text"] += 1
            elif isinstance(result, Unusable):
                unusable[result.reason] += 1
            else:
                raise self._error(batch, place, result.cause)
        self.findings.unusable = dict(unusable)
        self.findings.cut = dict(
            Counter(self.findings.cut) + Counter(one.cut for one in documents if one.cut)
        )
        if documents:
            self._check_ids(batch, kept, documents)
            writer.add(documents, np.array(batch.files)[kept], np.array(batch.numbers)[kept])

    def _check_ids(self, batch: _Batch, places: list[int], documents: list[Document]) -> None:
        tokens = np.concatenate([one.tokens for one in documents])
        self.findings.largest_token = max(self.findings.largest_token, int(tokens.max()))
        if tokens.min() >= 0 and self.findings.largest_token < self.vocab_size:
            return
        for place, one in zip(places, documents, strict=True):
            if len(outside := one.tokens[(one.tokens < 0) | (one.tokens >= self.vocab_size)]):
                raise self._error(
                    batch,
                    place,
                    f"token id {outside[0]} is outside the model's vocabulary of {self.vocab_size}; "
                    "use the tokenizer that belongs to the model, or raise model.config.vocab_size",
                )

    def _error(self, batch: _Batch, place: int, cause: str) -> DataError:
        file = batch.files[place]
        return DataError(f"{self.files[file].location} {self._units[file]} {batch.numbers[place]}: {cause}")
