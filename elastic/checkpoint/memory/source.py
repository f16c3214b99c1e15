"""A copy in memory as a source of state, read by ranges as a checkpoint is."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from pydantic import TypeAdapter

from elastic.checkpoint.layout import Layout
from elastic.checkpoint.load import RangeReader
from elastic.checkpoint.manifest import checksum
from elastic.checkpoint.memory.copies import Copy, Place
from elastic.checkpoint.memory.format import IMAGE_OFFSET, INDEX, LAYOUT, RECORD, Record
from elastic.checkpoint.memory.node import Memory
from elastic.checkpoint.shard import CheckedImage, ShardIndex
from elastic.errors import DamagedCheckpointError

RECORDS = TypeAdapter(Record)
_CONNECTIONS = 4


class CopySource:
    """Reads from this node where it can. What fails its checksum in one place is read from the other."""

    def __init__(self, copy: Copy, memories: Mapping[str, Memory], node: str) -> None:
        self._copy, self._memories, self._node = copy, memories, node
        self._silent: set[str] = set()

    def record(self) -> Record:
        return RECORDS.validate_json(self._note(0, RECORD))

    def reader(self) -> RangeReader:
        layout = Layout.model_validate_json(self._note(0, LAYOUT))
        return RangeReader(f"the copy of step {self._copy.step}", layout, self._image, _CONNECTIONS)

    def _image(self, writer: int) -> CheckedImage:
        index = ShardIndex.model_validate_json(self._note(writer, INDEX))

        def read(place: Place, offset: int, size: int) -> bytes:
            return self._read(place, IMAGE_OFFSET + offset, min(size, index.size - offset))

        readers = [partial(read, place) for place in self._places(writer)]
        return CheckedImage(f"rank {writer}'s copy", index, readers)

    def _note(self, writer: int, note: int) -> bytes:
        header = self._copy.headers[writer]
        for place in self._places(writer):
            with suppress(DamagedCheckpointError):
                data = self._read(place, *header.place_of(note))
                if checksum(data) == header.note_checksums[note]:
                    return data
        raise DamagedCheckpointError(f"rank {writer}'s copy cannot be read, or does not match its checksum")

    def _places(self, writer: int) -> list[Place]:
        return sorted(self._copy.places[writer], key=lambda place: place.node != self._node)

    def _read(self, place: Place, offset: int, size: int) -> bytes:
        try:
            if place.node == self._node:
                with open(place.path, "rb", buffering=0) as file:
                    return os.pread(file.fileno(), size, offset)
            if place.node not in self._silent:
                return self._memories[place.node].read(place.name, offset, size)
        except OSError:
            self._silent.add(place.node)  # Each further range would wait for it as long.
        raise DamagedCheckpointError(f"node {place.node[:8]} no longer has {place.name}")
