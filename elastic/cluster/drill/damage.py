"""Flipping bits in what a run would be restored from."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from elastic.checkpoint.catalog import Checkpoint
from elastic.checkpoint.memory.format import IMAGE_OFFSET, Header
from elastic.checkpoint.memory.node import FILE_PREFIX, HEADER_BYTES
from elastic.checkpoint.shard import shard_file


def damage_checkpoint(checkpoint: Checkpoint) -> None:
    shard = bytearray(checkpoint.folder.read(shard_file(0)))
    shard[len(shard) // 2] ^= 1
    checkpoint.folder.write(shard_file(0), bytes(shard))


def copy_files(processes: Iterable[psutil.Process]) -> list[Path]:
    """One path to each file of copies that these processes hold."""
    paths = {}
    for process in processes:
        with contextlib.suppress(OSError):
            for path in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(path).startswith(f"/memfd:{FILE_PREFIX}"):
                        paths[path.stat().st_ino] = path
    return [*paths.values()]


def damage_copies(processes: Iterable[psutil.Process]) -> None:
    """No copy may be in flight: a bit that flips before the checksum is taken is a wrong result."""
    for path in copy_files(processes):
        with contextlib.suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
            if header := Header.decode(file.read(HEADER_BYTES)):
                middle = IMAGE_OFFSET + header.image_bytes // 2
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, middle)[0] ^ 1]), middle)
