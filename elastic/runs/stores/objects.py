"""What S3 and Google Cloud Storage share: `pyarrow.fs` for the bulk of the bytes, and a test of absence."""

import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from urllib.parse import urlencode

import pyarrow
from pyarrow.fs import FileSystem, FileType

from elastic.errors import StorageError
from elastic.runs.stores.base import Absent, Store

T = TypeVar("T")

# Arrow copies what it is given into parts that it sends in the background. Waiting for them after
# this many bytes bounds the copy, and still keeps eight parts in flight.
_WINDOW = 80 << 20


class ObjectStore(Store):
    """One bucket. Paths begin with the bucket's name, as Arrow's do."""

    scheme: ClassVar[str]
    refusals: ClassVar[tuple[str, ...]]
    """Words in an error which show that waiting would not help."""

    def __init__(self, bucket: str, options: Mapping[str, str]) -> None:
        self.bucket = bucket
        self.options = dict(options)
        self._clients: dict[tuple[int, str], Any] = {}
        self._locks: dict[int, threading.RLock] = {}

    @abstractmethod
    def connect(self) -> FileSystem: ...

    @abstractmethod
    def delete_prefix(self, path: str) -> None: ...

    def client(self, make: Callable[[], T]) -> T:
        """What `make` returns, made once in each process: connections do not survive a fork."""
        key = (os.getpid(), make.__name__)
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if key not in self._clients:
                self._clients[key] = make()
            return self._clients[key]

    def filesystem(self) -> FileSystem:
        return self.client(self.connect)

    def key(self, path: str) -> str:
        return path.removeprefix(f"{self.bucket}/")

    def location(self, path: str) -> str:
        query = f"?{urlencode(self.options, safe=':/')}" if self.options else ""
        return f"{self.scheme}://{path}{query}"

    def size(self, path: str) -> int:
        info = self.filesystem().get_file_info(path)
        if info.type != FileType.File:
            self._confirm_bucket()
            raise Absent
        return info.size

    def exists(self, path: str) -> bool:
        if self.filesystem().get_file_info(path).type != FileType.NotFound:
            return True
        self._confirm_bucket()
        return False

    def write(self, path: str, parts: Sequence[memoryview], durable: bool) -> None:
        self._send(path, parts)

    def upload(self, path: str, source: Path) -> None:
        with pyarrow.memory_map(str(source)) as mapped:
            self._send(path, [memoryview(mapped.read_buffer())])

    def _send(self, path: str, parts: Iterable[memoryview]) -> None:
        with self.filesystem().open_output_stream(path, compression=None) as stream:
            unsent = 0
            for part in parts:
                for start in range(0, len(part), _WINDOW):
                    unsent += stream.write(part[start : start + _WINDOW])
                    if unsent >= _WINDOW:
                        stream.flush()
                        unsent = 0

    def delete_tree(self, path: str) -> None:
        if path == self.bucket:
            raise StorageError(f"refusing to delete the whole bucket {self.location(path)}")
        self.delete_prefix(path)

    def may_pass(self, error: Exception) -> bool:
        return not any(word in str(error) for word in self.refusals)

    def _confirm_bucket(self) -> None:
        """A gateway with nothing behind it, or the wrong endpoint, says "not found" of every file."""
        # Many roles may use a bucket's files and not ask about the bucket. Their refusal is no 404.
        with suppress(OSError):
            if self.filesystem().get_file_info(self.bucket).type == FileType.NotFound:
                raise StorageError(
                    f"the store knows no bucket {self.location(self.bucket)}; "
                    "check its name and the endpoint, or create it"
                )
