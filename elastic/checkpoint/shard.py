"""One writer's safetensors file, and the index that lets any range of it be read and checked."""

from collections.abc import Iterable, Iterator, Sequence

from pydantic import BaseModel

from elastic.checkpoint.manifest import checksum, read_checked
from elastic.errors import DamagedCheckpointError, StorageError
from elastic.runs.storage import Folder

CHUNK_BYTES = 1 << 20
_CHUNKS_PER_READ = 8


def shard_file(writer: int) -> str:
    return f"shard-{writer:05d}.safetensors"


def index_file(writer: int) -> str:
    return f"shard-{writer:05d}.json"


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


class Shard:
    """A stored shard. Nothing is returned from it that has not passed its checksum."""

    def __init__(self, folder: Folder, writer: int, index_checksum: str, copy: Folder | None = None) -> None:
        self._folder, self._copy, self._file = folder, copy, shard_file(writer)
        self.index = ShardIndex.model_validate_json(read_checked(folder, index_file(writer), index_checksum))

    def reads_for(self, byte_ranges: Iterable[tuple[int, int]]) -> Iterator[range]:
        """The runs of chunks that cover these ranges, each chunk once."""
        size = self.index.chunk_bytes
        needed = sorted(
            {chunk for low, high in byte_ranges for chunk in range(low // size, -(-high // size))}
        )
        return _runs(needed)

    def read(self, chunks: range) -> bytes:
        if self._copy is not None:
            try:
                return self._read_from(self._copy, chunks)
            except (DamagedCheckpointError, StorageError):
                self._copy = None
        return self._read_from(self._folder, chunks)

    def verify(self) -> None:
        for chunks in self.reads_for([(0, self.index.size)]):
            self._read_from(self._folder, chunks)

    def _read_from(self, folder: Folder, chunks: range) -> bytes:
        size = self.index.chunk_bytes
        try:
            data = folder.read_range(self._file, chunks.start * size, len(chunks) * size)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{self._file} is missing") from None
        view = memoryview(data)
        for place, chunk in enumerate(chunks):
            if checksum(view[place * size : (place + 1) * size]) != self.index.chunks[chunk]:
                raise DamagedCheckpointError(
                    f"{self._file} does not match its checksum in the chunk at byte {chunk * size}"
                )
        return data


def _runs(chunks: Sequence[int]) -> Iterator[range]:
    begin = 0
    for end in range(1, len(chunks) + 1):
        if end == len(chunks) or chunks[end] != chunks[end - 1] + 1 or end - begin == _CHUNKS_PER_READ:
            yield range(chunks[begin], chunks[end - 1] + 1)
            begin = end
