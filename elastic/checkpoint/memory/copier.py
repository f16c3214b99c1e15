"""Copying a rank's share of the state to its node's memory, and in the background to another node's."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

import torch

from elastic.checkpoint.manifest import checksum
from elastic.checkpoint.memory.format import IMAGE_OFFSET, Header, Record
from elastic.checkpoint.memory.node import HEADER_BYTES, Memory
from elastic.checkpoint.memory.pace import Timing
from elastic.checkpoint.memory.slot import Slot
from elastic.checkpoint.memory.source import RECORDS
from elastic.checkpoint.memory.twins import SLOTS, bytes_by_node, twin_holders
from elastic.checkpoint.pieces import Piece
from elastic.checkpoint.shard import ShardIndex
from elastic.checkpoint.snapshot import Snapshot, image_bytes, layout_of
from elastic.ranks import Ranks
from elastic.runs.parallel import in_background


class NoMemoryError(Exception):
    """Some node cannot hold the copies. It is raised on every rank."""


class Copier:
    """At most one copy is in flight. Every rank makes the same calls in the same order.

    Updates are made in place and a kill can land between ranks, so a copy never overwrites the one before it.
    """

    def __init__(
        self,
        pieces: Sequence[Piece],
        memories: Mapping[str, Memory],
        node: str,
        attempt: int,
        reached: Callable[..., None],
    ) -> None:
        self._ranks = ranks = Ranks.everyone(private=True)
        self._attempt, self._reached = attempt, reached
        shares = [piece.share(ranks) for piece in pieces]
        nodes, sizes = zip(*ranks.gather((node, image_bytes(shares))), strict=True)
        holders = twin_holders(nodes)
        self._holder = holders[ranks.rank]
        self._wards = [writer for writer, holder in enumerate(holders) if holder == ranks.rank]
        """The ranks whose twins this one holds."""
        self._open_files, self._slots = ExitStack(), dict[int, list[Slot]]()
        self._snapshots: dict[int, Snapshot] = {}
        problem = None
        try:
            if (needed := bytes_by_node(nodes, sizes)[node]) > (room := memories[node].room()):
                problem = f"node {node[:8]} has {room / 1e9:.1f} GB to spare, and needs {needed / 1e9:.1f} GB"
            else:
                self._open(memories[node], {writer: sizes[writer] for writer in (ranks.rank, *self._wards)})
        except (OSError, KeyError) as error:
            problem = f"node {node[:8]} cannot hold them: {error!r}"
        if problem := next(filter(None, ranks.gather(problem)), None):
            self.close()
            raise NoMemoryError(problem)
        self._layout = layout_of(shares, ranks)
        self._newest: int | None = None
        self._pinned: int | None = None
        self._flight: Future[Timing] | None = None
        self._settling = 0.0
        self._on_cpu = not any(piece.data.is_cuda for piece in shares)

    @property
    def has_twins(self) -> bool:
        return self._holder is not None

    def start(
        self, record: Record, pieces: Sequence[Piece], step_seconds: float, when_whole: Callable[[], None]
    ) -> Snapshot:
        """The snapshot of a step that is being saved stays as it is while records name that save."""
        assert self._flight is None, "the last copy must be finished first"
        began, step = time.perf_counter(), record.contents.step
        if record.saving in (None, step):
            self._pinned = None
        slot = self._newest = min(set(range(SLOTS)) - {self._newest, self._pinned})
        if record.saving == step:
            self._pinned = slot
        shares, own = [piece.share(self._ranks) for piece in pieces], self._slots[self._ranks.rank][slot]
        own.clear()
        if slot not in self._snapshots:
            self._snapshots[slot] = Snapshot(shares, own.image)
        self._snapshots[slot].take(shares)
        timing = Timing(cost=self._settling + time.perf_counter() - began, flight=0, step=step_seconds)
        self._flight, self._settling = (
            in_background(partial(self._copy, slot, record, timing, when_whole), "elastic-copy"),
            0.0,
        )
        return self._snapshots[slot]

    def settle(self) -> None:
        """Return once the state may be changed."""
        if self._newest is not None:
            began = time.perf_counter()
            self._snapshots[self._newest].settle()
            self._settling += time.perf_counter() - began

    def finish(self) -> Timing | None:
        """Wait until the copy in flight, if there is one, is whole on every node."""
        flight, self._flight = self._flight, None
        return flight.result() if flight else None

    def close(self) -> None:
        """The node keeps the files. This process lets go of them, since it may serve another attempt."""
        self._open_files.close()
        self._slots, self._snapshots, self._newest = {}, {}, None

    def _open(self, memory: Memory, sizes: Mapping[int, int]) -> None:
        names = {
            writer: [f"a{self._attempt}-rank{writer}-slot{slot}" for slot in range(SLOTS)] for writer in sizes
        }
        paths = memory.create({name: IMAGE_OFFSET + sizes[one] for one in sizes for name in names[one]})
        for writer, size in sizes.items():
            for name in names[writer]:
                self._slots.setdefault(writer, []).append(slot := Slot(paths[name], size))
                self._open_files.callback(slot.close)

    def _copy(self, slot: int, record: Record, timing: Timing, when_whole: Callable[[], None]) -> Timing:
        ranks, snapshot, step = self._ranks, self._snapshots[slot], record.contents.step
        began = time.perf_counter()
        snapshot.settle()
        self._reached("copy.begin", step)
        notes = [ShardIndex.of(snapshot.image, snapshot.offsets).model_dump_json().encode()]
        if self._layout:
            notes += [self._layout, json.dumps(RECORDS.dump_python(record, mode="json")).encode()]
        header = Header(
            attempt=self._attempt,
            step=step,
            writer=ranks.rank,
            writers=ranks.size,
            image_bytes=len(snapshot.image),
            note_bytes=[len(note) for note in notes],
            note_checksums=[checksum(note) for note in notes],
        ).encode()
        self._slots[ranks.rank][slot].seal(header, notes)
        self._reached("copy.sealed", step)
        if self.has_twins:
            self._exchange(slot, header, b"".join(notes))
        flight = time.perf_counter() - began
        # On a CPU, the background work takes its time from training.
        timing = timing._replace(cost=timing.cost + flight * self._on_cpu, flight=flight)
        # This is also the barrier after which the copy before this one may be overwritten.
        slowest = ranks.max(torch.tensor(timing, dtype=torch.float64))
        when_whole()
        self._reached("copy.done", step)
        return Timing(*slowest.tolist())

    def _exchange(self, slot: int, header: bytes, notes: bytes) -> None:
        """Send this rank's copy to its holder, and take in those of its wards."""
        assert self._holder is not None
        twins = {ward: self._slots[ward][slot] for ward in self._wards}
        headers = {ward: bytearray(HEADER_BYTES) for ward in twins}
        for twin in twins.values():
            twin.clear()
        self._ranks.transfer(
            {self._holder: [_tensor(bytearray(header)), self._slots[self._ranks.rank][slot].image]},
            {ward: [_tensor(headers[ward]), twin.image] for ward, twin in twins.items()},
        )
        theirs = {
            ward: bytearray(sum(Header.model_validate_json(one).note_bytes)) for ward, one in headers.items()
        }
        self._ranks.transfer(
            {self._holder: [_tensor(bytearray(notes))]},
            {ward: [_tensor(one)] for ward, one in theirs.items()},
        )
        for ward, twin in twins.items():
            twin.seal(bytes(headers[ward]), [bytes(theirs[ward])])


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
