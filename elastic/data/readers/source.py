"""One file being read: as bytes with any compression undone, or as numbered lines of text."""

import codecs
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, BinaryIO

import pyarrow as pa

from elastic.config.data import DataConfig
from elastic.data.documents import Row
from elastic.data.files import DataFile
from elastic.data.readers.fields import Fields
from elastic.data.readers.spans import FileSpan
from elastic.encoding import encoding_of, escape_stray_bytes
from elastic.errors import DataError

NumberedRow = tuple[int, Row, int]
"""A row's line or number in its file, the row, and roughly its size in bytes."""

_HEAD_BYTES = 1 << 16
# Arrow tells compression only from a file's name, which downloads often leave wrong.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "lz4": rb"\x04\x22\x4d\x18",
    "xz": rb"\xfd7zXZ\x00",
}
# Decoding runs a block ahead of the lines. Leaving a mark that no text can hold shows which line was bad.
_UNDECODABLE = "elastic-undecodable"
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", error.end))


class RowError(DataError):
    """A fault in a file, at a line or row if it has a `number`."""

    def __init__(self, location: str, unit: str, number: int | None, cause: str) -> None:
        super().__init__(location, unit, number, cause)
        self.location, self.unit, self.number, self.cause = location, unit, number, cause

    def __str__(self) -> str:
        place = f" {self.unit} {self.number}" if self.number else ""
        return f"{escape_stray_bytes(self.location)}{place}: {self.cause}"

    def after(self, count: int) -> "RowError":
        """As numbered in the whole file, when `count` lines or rows come before the part that raised it."""
        return RowError(self.location, self.unit, self.number and self.number + count, self.cause)


class Source:
    def __init__(
        self, file: DataFile, raw: BinaryIO, config: DataConfig, fields: Fields, span: FileSpan | None = None
    ) -> None:
        self.file = file
        self.raw = raw
        self.config = config
        self.fields = fields
        self.span = span
        """The stretch to read, if not the whole file."""
        self.unit = "line"
        """What the row numbers count."""
        self.count = 0
        """How many of those a span held, blank ones too, once it has been read."""
        self.notes: list[str] = []
        """What was passed over or decided, for the user to see."""
        self.class_names: dict[str, list[str]] = {}
        """The classes of each field for which the file lists them, once a row has been read."""
        self._bytes_given = 0
        # Token ids, or the middle of a file, may happen to start as compressed data does.
        magic = b"" if span or file.index else raw.read(16)
        self.compression = next(
            (name for name, start in _COMPRESSIONS.items() if re.match(start, magic)), None
        )

    @property
    def bytes_done(self) -> int:
        """Roughly how much of the file or span has been read."""
        return min(self._bytes_given, self.span.size) if self.span else self.raw.tell()

    def counted(self, rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
        """A table is read out of order, so a position in it says less than the sizes of the rows given."""
        for row in rows:
            self._bytes_given += row[2]
            yield row

    def error(self, number: int | None, cause: str) -> RowError:
        return RowError(self.file.location, self.unit, number, cause)

    def too_long(self, number: int) -> DataError:
        limit = self.config.max_row_bytes
        return self.error(number, f"the row is over {limit:,} bytes; split it, or raise data.max_row_bytes")

    def check_size(self, number: int, text: str) -> None:
        limit = self.config.max_row_bytes
        if len(text) > limit // 4 and (len(text) > limit or len(text.encode(errors="replace")) > limit):
            raise self.too_long(number)

    @cached_property
    def head(self) -> bytes:
        with self.open() as stream:
            return stream.read(_HEAD_BYTES)

    @cached_property
    def head_text(self) -> str:
        return self.head.decode(self.encoding, "replace").lstrip("\ufeff")

    @cached_property
    def encoding(self) -> str:
        return "utf-8" if self.span else encoding_of(self.head, self.config.encoding)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The content from its start. Only one stream is in use at a time."""
        self.raw.seek(0)
        stream: Any = _Borrowed(self.raw)
        try:
            if self.compression == "xz":
                stream = lzma.LZMAFile(stream)  # noqa: SIM115
            elif self.compression:
                stream = pa.CompressedInputStream(stream, self.compression)
            yield stream
        except (OSError, EOFError, lzma.LZMAError) as error:
            if self.compression:
                raise self.error(
                    None, f"damaged or incomplete {self.compression} data ({error}); copy it again"
                ) from error
            raise self.error(None, f"cannot be read: {error}") from error

    @contextmanager
    def open_text(self) -> Iterator[io.TextIOWrapper]:
        """Any line ending reads as a newline. Pass what is read through `check_text`."""
        encoding = self.encoding
        with self.open() as stream:
            yield io.TextIOWrapper(io.BufferedReader(_Borrowed(stream), 1 << 20), encoding, _UNDECODABLE)

    def check_text(self, number: int, text: str) -> None:
        """`text` starts on line `number`."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            before = text[max(0, error.start - 30) : error.start].rpartition("\n")[2]
            raise self.error(
                number + text.count("\n", 0, error.start),
                f"not valid {self.encoding.upper()} text{f' after {before!r}' if before else ''}; "
                "save it as UTF-8, or set data.encoding (cp1252 is usual on Windows)",
            ) from None
        if (zero := text.find("\0")) >= 0:
            cause = "holds a zero byte, so the file is binary or damaged; if it is UTF-16, set data.encoding"
            raise self.error(number + text.count("\n", 0, zero), cause)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Every line, without its ending."""
        limit = self.config.max_row_bytes
        number = 0
        with self.open_text() as text:
            for number, line in enumerate(iter(partial(text.readline, limit + 2), ""), 1):
                # DOS tools end a file with Ctrl-Z.
                line = line[:-1] if line[-1] == "\n" else line.removesuffix("\x1a")
                if not line.isascii() or "\0" in line:
                    self.check_text(number, line)
                    # Files joined with `cat` keep each one's byte-order mark.
                    line = line.lstrip("\ufeff")
                if len(line) > limit // 4:
                    self.check_size(number, line)
                yield number, line
        self.count = number


class _Borrowed(io.RawIOBase):
    """Lets a wrapper that closes its stream read one that must stay open."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
