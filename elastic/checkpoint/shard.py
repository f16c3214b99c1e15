"""One writer's safetensors file, and the index that lets any range of it be read and checked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from pydantic import BaseModel

from elastic.checkpoint.manifest import checksum, read_checked
from elastic.errors import DamagedCheckpointError, StorageError
from elastic.runs.parallel import in_parallel
from elastic.runs.storage import Folder

CHUNK_BYTES = 1 << 20
_LONGEST_READ = 8 << 20


def shard_file(writer: int) -> str:
    return f"shard-{writer:05d}.safetensors"


def index_file(writer: int) -> str:
    return f"shard-{writer:05d}.json"


def read_size(total: int, connections: int) -> int:
    """The most to ask for at once: enough reads to fill every connection, and few bytes in memory."""
    return min(total // connections, _LONGEST_READ)


class ShardIndex(BaseModel):
    size: int
    chunk_bytes: int
    chunks: list[str]
    """The checksum of each `chunk_bytes` of the file, header included."""
    offsets: dict[str, int]
    """Where each tensor's fragment starts in the file."""

    @classmethod
    def of(cls, image: memoryview, offsets: dict[str, int]) -> "ShardIndex":
        chunks = [checksum(image[at : at + CHUNK_BYTES]) for at in range(0, len(image), CHUNK_BYTES)]
        return cls(size=len(image), chunk_bytes=CHUNK_BYTES, chunks=chunks, offsets=offsets)


class CheckedImage:
    """The bytes of one writer's shard, wherever they lie. Nothing is returned that fails its checksum."""

    def __init__(self, name: str, index: ShardIndex, readers: Sequence[Callable[[int, int], bytes]]) -> None:
        """Each reader takes an offset and a size. They are tried in order."""
        self.index, self._name, self._readers = index, name, readers

    def reads_for(self, byte_ranges: Iterable[tuple[int, int]], longest: int) -> Iterator[range]:
        """The runs of chunks that cover these ranges, each chunk once. `longest` is in bytes."""
        size = self.index.chunk_bytes
        needed = sorted(
            {chunk for low, high in byte_ranges for chunk in range(low // size, -(-high // size))}
        )
        return _runs(needed, -(-longest // size) or 1)

    def read(self, chunks: range) -> bytes:
        *nearer, last = self._readers
        for reader in nearer:
            with suppress(DamagedCheckpointError, StorageError):
                return self._read_from(reader, chunks)
        return self._read_from(last, chunks)

    def _read_from(self, reader: Callable[[int, int], bytes], chunks: range) -> bytes:
        size = self.index.chunk_bytes
        try:
            data = reader(chunks.start * size, len(chunks) * size)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{self._name} is missing") from None
        view = memoryview(data)
        for place, chunk in enumerate(chunks):
            if checksum(view[place * size : (place + 1) * size]) != self.index.chunks[chunk]:
                raise DamagedCheckpointError(
                    f"{self._name} does not match its checksum in the chunk at byte {chunk * size}"
                )
        return data


class Shard(CheckedImage):
    """A stored shard. `copy` is a nearer folder that may hold it too."""

    def __init__(self, folder: Folder, writer: int, index_checksum: str, copy: Folder | None = None) -> None:
        index = ShardIndex.model_validate_json(read_checked(folder, index_file(writer), index_checksum))
        name, self._connections = shard_file(writer), folder.connections
        super().__init__(name, index, [partial(one.read_range, name) for one in (copy, folder) if one])

    def verify(self) -> None:
        size, stored = self.index.size, self._readers[-1]
        reads = self.reads_for([(0, size)], read_size(size, self._connections))
        in_parallel(lambda chunks: len(self._read_from(stored, chunks)), reads, self._connections)


def _runs(chunks: Sequence[int], longest: int) -> Iterator[range]:
    begin = 0
    for end in range(1, len(chunks) + 1):
        if end == len(chunks) or chunks[end] != chunks[end - 1] + 1 or end - begin == longest:
            yield range(chunks[begin], chunks[end - 1] + 1)
            begin = end
