"""Making one shard: read, encode, check and write, a batch at a time."""

import gc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from elastic.config.data import DataConfig
from elastic.data.documents import Document, Encoder, Malformed, Row, Unusable
from elastic.data.long_texts import UncuttableTextError
from elastic.data.readers.fields import Fields
from elastic.data.readers.formats import read_rows
from elastic.data.readers.parts import Part
from elastic.data.readers.source import RowError
from elastic.data.shards.records import SHARDS, Findings, ShardRecord
from elastic.data.shards.shard import NO_SHARD, ShardWriter, token_type_for
from elastic.data.tokenising.contents import SeenFile
from elastic.errors import DataError
from elastic.runs.storage import Folder

_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 8192


@dataclass(frozen=True)
class ShardJob:
    """One part of a file, or several whole files."""

    key: str
    parts: tuple[Part, ...]
    files: tuple[SeenFile, ...]
    """The file of each part."""

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def record_name(self) -> str:
        return f"{SHARDS}/{self.key}.json"

    def is_in_reach(self) -> bool:
        return all(file.is_in_reach() for file in self.files)


@dataclass(frozen=True)
class Tokeniser:
    """What the jobs of a set share."""

    tokens: Folder
    config: DataConfig
    fields: Fields
    encoder: Encoder
    vocab_size: int

    @property
    def token_type(self) -> str:
        return token_type_for(self.vocab_size - 1)

    def __call__(
        self, job: ShardJob, on_bytes: Callable[[int], None] = lambda done: None
    ) -> ShardRecord | RowError:
        """Make and commit the shard. A bad row is returned: only the caller can number it in its file."""
        reading = _Pass(job.parts, self.config, self.fields, self.encoder, self.vocab_size)
        with ShardWriter(self.token_type) as writer:
            try:
                reading.write_to(writer, on_bytes)
            except RowError as error:
                return error
            for file in job.files:
                file.check_unchanged()
            shard, size = writer.close(self.tokens) if writer.lengths["tokens"] else (NO_SHARD, 0)
        record = ShardRecord(
            shard=shard, size=size, findings=reading.findings, has_rows=reading.has_rows, count=reading.count
        )
        if size:  # Data that is refused as empty leaves nothing behind.
            record.write(self.tokens, job.record_name)
        return record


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
class _Pass:
    parts: Sequence[Part]
    config: DataConfig
    fields: Fields
    encoder: Encoder
    vocab_size: int
    findings: Findings = field(default_factory=Findings)
    has_rows: list[bool] = field(default_factory=list)
    count: int = 0
    _units: dict[int, str] = field(default_factory=dict)

    def write_to(self, writer: ShardWriter, on_bytes: Callable[[int], None]) -> None:
        # Tokenizers release the GIL, so reading and writing go on beside them. An encoder sees one thread.
        with _collecting_by_hand(), ThreadPoolExecutor(1, thread_name_prefix="encode") as thread:
            waiting: list[tuple[_Batch, Future[Sequence[Document | Unusable | Malformed]]]] = []

            def write_oldest() -> None:
                batch, results = waiting.pop(0)
                try:
                    self._write(writer, batch, results.result())
                except UncuttableTextError as error:
                    # A row that long ends its batch.
                    raise self._error(batch, len(batch.rows) - 1, str(error)) from None
                on_bytes(batch.bytes_done)
                del batch, results
                gc.collect(1)

            for batch in self._batches():
                waiting.append((batch, thread.submit(self.encoder.encode, batch.rows)))
                if len(waiting) > 1:
                    write_oldest()
            while waiting:
                write_oldest()

    def _batches(self) -> Iterator[_Batch]:
        batch, size, earlier = _Batch(), 0, 0
        for index, part in enumerate(self.parts):
            with part.open(self.config, self.fields) as source:
                number = 0
                for number, row, row_size in read_rows(source):
                    batch.rows.append(row)
                    batch.files.append(index)
                    batch.numbers.append(number)
                    size += row_size
                    if size >= _BATCH_BYTES or len(batch.rows) == _BATCH_ROWS:
                        self._units[index], batch.bytes_done = source.unit, earlier + source.bytes_done
                        yield batch
                        batch, size = _Batch(), 0
            self._units[index], self.count = source.unit, source.count
            earlier += part.size
            self.has_rows.append(number > 0)
            self.findings.note(index, source.notes if number or part.span else ["is empty"])
        if batch.rows:
            batch.bytes_done = earlier
            yield batch

    def _write(
        self, writer: ShardWriter, batch: _Batch, results: Sequence[Document | Unusable | Malformed]
    ) -> None:
        if len(results) != len(batch.rows):
            raise DataError(
                f"{type(self.encoder).__name__} gave {len(results)} results for {len(batch.rows)} rows"
            )
        kept: list[int] = []
        documents: list[Document] = []
        findings = self.findings
        for place, result in enumerate(results):
            if isinstance(result, Malformed):
                raise self._error(batch, place, result.cause)
            if isinstance(result, Unusable):
                self._count(findings.unusable, result.reason, batch, place)
            elif fault := _fault_in(result):
                raise self._error(batch, place, f"{type(self.encoder).__name__} gave {fault}")
            elif not len(result.tokens):
                self._count(findings.unusable, "no text", batch, place)
            else:
                kept.append(place)
                documents.append(result)
                if result.cut:
                    self._count(findings.cut, result.cut, batch, place)
                for warning in result.warnings:
                    self._count(findings.warnings, warning, batch, place)
        if documents:
            self._check_ids(batch, kept, documents)
            writer.add(documents, np.array(batch.files)[kept], np.array(batch.numbers)[kept])

    def _count(self, counts: dict[str, int], text: str, batch: _Batch, place: int) -> None:
        counts[text] = counts.get(text, 0) + 1
        file = batch.files[place]
        self.findings.examples.setdefault(text, (file, self._units[file], batch.numbers[place]))

    def _check_ids(self, batch: _Batch, places: list[int], documents: list[Document]) -> None:
        tokens = np.concatenate([one.tokens for one in documents])
        self.findings.largest_token = max(self.findings.largest_token, int(tokens.max()))
        if tokens.min() >= 0 and self.findings.largest_token < self.vocab_size:
            return
        for place, one in zip(places, documents, strict=True):
            ids = np.asarray(one.tokens)
            if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
                raise self._error(
                    batch,
                    place,
                    f"token id {outside[0]} is outside the model's vocabulary of {self.vocab_size}; "
                    "use the tokenizer that belongs to the model, or raise model.config.vocab_size",
                )

    def _error(self, batch: _Batch, place: int, cause: str) -> RowError:
        file = batch.files[place]
        return RowError(self.parts[file].file.location, self._units[file], batch.numbers[place], cause)


def _fault_in(document: Document) -> str | None:
    """The store casts each array to a narrow type, which would change these values without a word."""
    tokens, boundaries, mask = np.asarray(document.tokens), document.boundaries, document.loss_mask
    if tokens.ndim != 1:
        return f"tokens of shape {tokens.shape}, where one dimension is needed"
    if tokens.dtype.kind not in "iu" and len(tokens):
        return f"tokens of type {tokens.dtype}, where integers are needed"
    if boundaries is not None and len(boundaries := np.asarray(boundaries)):
        if boundaries.ndim != 1 or boundaries.dtype.kind not in "iu":
            return f"boundaries of type {boundaries.dtype}, where a list of integers is needed"
        if boundaries.min() < 0 or boundaries.max() >= 1 << 32:
            return "a boundary that is no offset into its tokens"
    if mask is not None:
        if (mask := np.asarray(mask)).shape != tokens.shape:
            return "a loss mask that is not as long as its tokens"
        if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
            return "a loss mask with values other than 0 and 1"
    for name, value in document.fields.items():
        if not (isinstance(name, str) and _is_numbers(value)):
            return f"a field {name!r} of {value!r:.40}, where a number or an array of numbers is needed"
    return None


def _is_numbers(value: object) -> bool:
    try:
        return np.asarray(value).dtype.kind in "biuf"
    except ValueError:  # Lists of unequal lengths.
        return False
