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
from elastic.errors import DataError

NumberedRow = tuple[int, Row, int]
"""A row's line or number in its file, the row, and roughly its size in bytes."""

_HEAD_BYTES = 1 << 16
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "lz4": rb"\x04\x22\x4d\x18",
    "xz": rb"\xfd7zXZ\x00",
}
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# Decoding runs a block ahead of the lines. Leaving a mark that no text can hold shows which line was bad.
_UNDECODABLE = "elastic-undecodable"
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", error.end))


class Source:
    def __init__(self, file: DataFile, raw: BinaryIO, config: DataConfig, fields: Fields) -> None:
        self.file = file
        self.config = config
        self.fields = fields
        self.unit = "line"
        """What the row numbers count."""
        self.notes: list[str] = []
        """What was passed over or decided, for the user to see."""
        self.raw = raw
        magic = raw.read(16)
        self.compression = next(
            (name for name, start in _COMPRESSIONS.items() if re.match(start, magic)), None
        )

    def error(self, number: int | None, cause: str) -> DataError:
        return DataError(f"{self.file.location}{f' {self.unit} {number}' if number else ''}: {cause}")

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
        for mark, name in _MARKS.items():
            if self.head.startswith(mark):
                return name
        if self.config.encoding:
            return {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(
                self.config.encoding, self.config.encoding
            )
        # With no mark, UTF-16 shows in the zero bytes of its ASCII characters, all on one side.
        even, odd = self.head[0::2].count(0), self.head[1::2].count(0)
        if max(even, odd) > max(len(self.head) // 16, 8 * min(even, odd)):
            return "utf-16-le" if odd > even else "utf-16-be"
        return "utf-8"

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
