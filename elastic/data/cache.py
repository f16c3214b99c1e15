"""Token stores in `<storage>/.tokens`, and each node's copies of those in object storage.

An entry is a folder named by all that went into it. It holds one store, or the two of a split, and a manifest
that is the commit: on a disk the folder is renamed into place, and in object storage the manifest goes last.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout
from pydantic import BaseModel

from elastic.data.files import DataFile
from elastic.errors import DataError, NewerFormatError, StorageError
from elastic.runs.storage import Folder

FORMAT = 1
MANIFEST = "manifest.json"
_WORTH_REMEMBERING = 32 << 20


class StoreSummary(BaseModel):
    fingerprint: str
    """Of the documents alone: the same from any file, form or tokenizer that gives these tokens."""
    documents: int
    tokens: int
    token_type: str


class Findings(BaseModel):
    """What reading a set found beside its documents."""

    unusable: dict[str, int] = {}
    cut: dict[str, int] = {}
    notes: list[tuple[int, str]] = []
    """By the number of the file, since a cached store outlives its files' names."""
    more_notes: int = 0
    largest_token: int = 0


class StoredFile(BaseModel):
    size: int
    checksum: str


class Manifest(BaseModel):
    format: int = FORMAT
    stores: dict[str, StoreSummary]
    findings: Findings
    files: dict[str, StoredFile]


def node_cache() -> Path:
    if chosen := os.environ.get("ELASTIC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "elastic")


def checksums(
    files: Sequence[DataFile], memo: Folder | None = None, on_bytes: Callable[[int], None] | None = None
) -> list[str]:
    """Each file's hash. They are remembered in `memo`, so a restart does not read a large corpus again."""
    name = None
    if memo is not None and sum(file.size for file in files) >= _WORTH_REMEMBERING:
        stamps = [file.stamp() for file in files]
        if None not in stamps:
            name = f"checksums/{xxhash.xxh3_128_hexdigest(json.dumps([FORMAT, stamps]).encode())}.json"
            with suppress(FileNotFoundError, ValueError):
                return json.loads(memo.read(name))
    found, done = [], 0
    for file in files:
        digest = xxhash.xxh3_128()
        with file.open() as stream:
            try:
                while block := stream.read(8 << 20):
                    digest.update(block)
                    done += len(block)
                    if on_bytes:
                        on_bytes(done)
            except OSError as error:
                raise DataError(f"{file.location}: cannot be read: {error}") from error
        found.append(digest.hexdigest())
    if memo is not None and name:
        memo.write(name, json.dumps(found).encode())
    return found


class Entry:
    def __init__(self, tokens: Folder, key: str) -> None:
        self._tokens = tokens
        self.folder = tokens / key
        self.is_remote = tokens.local_path is None
        self._home = tokens.local_path or node_cache() / "tokens"
        self.path = self._home / key
        """Where this node maps the stores from."""

    def manifest(self) -> Manifest | None:
        """None if the entry was never committed, or its manifest is damaged."""
        try:
            stored = json.loads(self.folder.read(MANIFEST))
            if stored["format"] > FORMAT:
                raise NewerFormatError(f"{self.folder.location} is from a later release; upgrade elastic")
            return Manifest.model_validate(stored)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def is_sound(self, manifest: Manifest) -> bool:
        """Objects are checked by size here, and by checksum when a node fetches them."""
        if not self.is_remote:
            return self._is_here(manifest, self.path, self._tokens)
        sizes = {entry.name: entry.size for entry in self.folder.list(recursive=True)}
        return all(sizes.get(name) == file.size for name, file in manifest.files.items())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from building or fetching the same entry. They wait, then find it done."""
        try:
            self._home.mkdir(parents=True, exist_ok=True)
            with self._lock(self.path.name):
                yield
        except OSError as error:
            elsewhere = "ELASTIC_CACHE_DIR" if self.is_remote else "storage"
            raise StorageError(
                f"cannot write the token store in {self._home}: {error.strerror or error}; "
                f"free some space there, or point {elsewhere} elsewhere"
            ) from error

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder to build in, while locked. What killed processes left of theirs is removed."""
        partial = self.path.with_suffix(".partial")
        for other in self._home.glob("*.partial"):
            if other != partial:
                with suppress(Timeout), self._lock(other.stem).acquire(blocking=False):
                    shutil.rmtree(other, ignore_errors=True)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def commit(self, staged: Path, stores: dict[str, StoreSummary], findings: Findings) -> Manifest:
        paths = {path.relative_to(staged).as_posix(): path for path in sorted(staged.glob("*/*.arrow"))}
        files = [DataFile(str(path), path.stat().st_size) for path in paths.values()]
        stored = [
            StoredFile(size=file.size, checksum=found)
            for file, found in zip(files, checksums(files), strict=True)
        ]
        manifest = Manifest(stores=stores, findings=findings, files=dict(zip(paths, stored, strict=True)))
        if self.is_remote:
            for name, path in paths.items():
                self.folder.upload(name, path)
        (self.folder if self.is_remote else Folder(str(staged))).write(
            MANIFEST, manifest.model_dump_json().encode()
        )
        self._move_in(staged)
        return manifest

    def fetch(self, manifest: Manifest) -> None:
        """Bring an entry in object storage to this node, once for all its workers."""
        with self.locked():
            if self._is_here(manifest, self.path, Folder(str(self._home))):
                return
            with self.staging() as staged:
                with suppress(FileNotFoundError):
                    for name in manifest.files:
                        target = (Folder(str(staged)) / name).local_path
                        assert target is not None
                        target.parent.mkdir(exist_ok=True)
                        self.folder.download(name, target)
                if not self._is_here(manifest, staged, None):
                    raise DataError(
                        f"the token store {self.folder.location} is damaged; "
                        "delete it, and the same command will build it again"
                    )
                self._move_in(staged)

    def _is_here(self, manifest: Manifest, path: Path, memo: Folder | None) -> bool:
        files = [DataFile(str(path / name), file.size) for name, file in manifest.files.items()]
        if not all(
            os.path.isfile(one.location) and os.path.getsize(one.location) == one.size for one in files
        ):
            return False
        return checksums(files, memo) == [file.checksum for file in manifest.files.values()]

    def _move_in(self, staged: Path) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        staged.rename(self.path)

    def _lock(self, key: str) -> FileLock:
        return FileLock(self._home / f".{key}.lock")
