"""The memory that a node holds for its workers, as files that have no name in any folder.

The kernel frees such a file when the last process that has it open ends. So the files outlive a worker, and
nothing is left of them once their holder has gone, however it went.
"""

import os
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

HEADER_BYTES = 512
FILE_PREFIX = "elastic-copy-"
_CGROUP = Path("/sys/fs/cgroup")
_SPARE_SHARE = 0.1
"""Of a node's memory, what the copies leave free. Ray begins to kill workers when 5% is left."""


class HeldFile(NamedTuple):
    path: str
    """Where the node's other processes can open it."""
    header: bytes


class Memory(Protocol):
    """A `NodeMemory` in some other process. Any call raises OSError if that process does not answer."""

    def room(self) -> int: ...

    def create(self, sizes: Mapping[str, int]) -> dict[str, str]: ...

    def files(self) -> dict[str, HeldFile]: ...

    def read(self, name: str, offset: int, size: int) -> bytes: ...

    def release(self, names: Collection[str]) -> None: ...


class NodeMemory:
    """Thread-safe."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}
        self._lock = threading.Lock()

    def room(self) -> int:
        """The bytes that new files may take, once those that are held now have been released."""
        total, available = _total_and_available()
        with self._lock:
            held = sum(512 * os.fstat(one).st_blocks for one in self._descriptors.values())
        return max(0, available + held - int(_SPARE_SHARE * total))

    def create(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """Each file's path. A file takes memory only as it is written."""
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no memfd_create")
        with self._lock:
            for name, size in sizes.items():
                self._descriptors[name] = os.memfd_create(FILE_PREFIX + name)
                os.ftruncate(self._descriptors[name], size)
            return {name: _path(self._descriptors[name]) for name in sizes}

    def files(self) -> dict[str, HeldFile]:
        with self._lock:
            return {
                name: HeldFile(_path(descriptor), os.pread(descriptor, HEADER_BYTES, 0))
                for name, descriptor in self._descriptors.items()
            }

    def read(self, name: str, offset: int, size: int) -> bytes:
        with self._lock:
            if name not in self._descriptors:
                raise FileNotFoundError(f"{name} has been released")
            descriptor = os.dup(self._descriptors[name])
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)

    def release(self, names: Collection[str]) -> None:
        with self._lock:
            released = [self._descriptors.pop(name) for name in names if name in self._descriptors]
        for descriptor in released:
            os.close(descriptor)


def _path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _total_and_available() -> tuple[int, int]:
    """In a container, by its own limit if that is the nearer one."""
    machine = psutil.virtual_memory()
    with suppress(OSError, ValueError, KeyError):  # No cgroup, or one whose limit is "max".
        limit = int((_CGROUP / "memory.max").read_text())
        use = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(machine.total, limit), min(machine.available, limit - int(use["anon"]) - int(use["shmem"]))
    return machine.total, machine.available
