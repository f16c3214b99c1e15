"""Finding the steps of which the nodes hold every rank's copy."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from elastic.checkpoint.memory.format import Header
from elastic.checkpoint.memory.node import HeldFile, Memory
from elastic.runs.parallel import in_parallel

_NODES_AT_ONCE = 32


class Place(NamedTuple):
    node: str
    name: str
    path: str


@dataclass(frozen=True)
class Copy:
    """The whole state at the end of a step, as one attempt's ranks copied it."""

    attempt: int
    step: int
    headers: list[Header]
    places: list[list[Place]]
    """Both are by writer."""


class Inventory:
    """What the nodes that answer hold at one moment."""

    def __init__(self, memories: Mapping[str, Memory]) -> None:
        self._memories = memories
        listed = in_parallel(_files, memories.values(), _NODES_AT_ONCE)
        self._files = dict(zip(memories, listed, strict=True))

    @property
    def is_empty(self) -> bool:
        return not any(self._files.values())

    def copies(self, on_lineage: Callable[[int, int], bool]) -> list[Copy]:
        """Those that are complete and still part of the run, newest first."""
        found: defaultdict[tuple[int, int], dict[int, tuple[Header, list[Place]]]] = defaultdict(dict)
        for node, files in self._files.items():
            for name, file in files.items():
                if (header := Header.decode(file.header)) and on_lineage(header.attempt, header.step):
                    _, places = found[header.step, header.attempt].setdefault(header.writer, (header, []))
                    places.append(Place(node, name, file.path))
        complete = []
        for (step, attempt), by_writer in sorted(found.items(), reverse=True):
            headers, everywhere = zip(*(by_writer[writer] for writer in sorted(by_writer)), strict=True)
            if [header.writer for header in headers] == [*range(headers[0].writers)]:
                complete.append(Copy(attempt, step, [*headers], [*everywhere]))
        return complete

    def release(self, but: Collection[Copy] = ()) -> None:
        """Free the files that were listed. A node that does not answer now is asked by a later attempt."""
        wanted = {(place.node, place.name) for copy in but for places in copy.places for place in places}

        def release_on(node: str) -> None:
            if names := [name for name in self._files[node] if (node, name) not in wanted]:
                with suppress(OSError):
                    self._memories[node].release(names)
                for name in names:
                    del self._files[node][name]

        in_parallel(release_on, [node for node, files in self._files.items() if files], _NODES_AT_ONCE)


def _files(memory: Memory) -> dict[str, HeldFile]:
    try:
        return memory.files()
    except OSError:
        return {}
