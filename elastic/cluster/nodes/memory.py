"""A node's memory as workers anywhere reach it: through the node's agent."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from elastic.checkpoint.memory.node import HeldFile

CONCURRENCY_GROUPS = {"memory": 8}
"""Reads have threads of their own in the agent, so that a busy node still answers the driver."""
_ANSWER_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 5e6


@dataclass(frozen=True)
class RemoteMemory:
    agent: Any

    def room(self) -> int:
        return int(self._call("room"))

    def create(self, sizes: Mapping[str, int]) -> dict[str, str]:
        return dict(self._call("create", sizes))

    def files(self) -> dict[str, HeldFile]:
        return dict(self._call("files"))

    def read(self, name: str, offset: int, size: int) -> bytes:
        return bytes(self._call("read", name, offset, size, size=size))

    def release(self, names: Collection[str]) -> None:
        self._call("release", names)

    def ask(self, method: str, *arguments: object) -> Any:
        """Start a call, and do not wait for it."""
        return self.agent.use_memory.options(concurrency_group="memory").remote(method, *arguments)

    def _call(self, method: str, *arguments: object, size: int = 0) -> Any:
        try:
            return ray.get(
                self.ask(method, *arguments), timeout=_ANSWER_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
            )
        except ray.exceptions.RayError as error:
            raise OSError(str(error).strip().splitlines()[-1]) from None
