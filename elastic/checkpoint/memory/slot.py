"""A worker's view of one file of its node's memory."""

import mmap
import os
from collections.abc import Sequence

import torch

from elastic.checkpoint.memory.format import IMAGE_OFFSET
from elastic.checkpoint.memory.node import HEADER_BYTES


class Slot:
    def __init__(self, path: str, image_bytes: int) -> None:
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        mapped = mmap.mmap(self._file.fileno(), image_bytes, offset=IMAGE_OFFSET)
        self.image = torch.frombuffer(mapped, dtype=torch.uint8)
        """It stays mapped for as long as any view of it lives."""

    def clear(self) -> None:
        """Call before changing the image."""
        self._write(bytes(HEADER_BYTES), 0)

    def seal(self, header: bytes, notes: Sequence[bytes]) -> None:
        self._write(b"".join(notes), IMAGE_OFFSET + len(self.image))
        self._write(header, 0)

    def close(self) -> None:
        self._file.close()

    def _write(self, data: bytes, offset: int) -> None:
        os.pwrite(self._file.fileno(), data, offset)
