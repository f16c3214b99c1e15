"""Reading the ranges that one rank needs, whichever workers and ZeRO stage wrote them."""

import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from elastic.checkpoint.catalog import Checkpoint
from elastic.checkpoint.layout import LAYOUT, Layout
from elastic.checkpoint.pieces import Piece, as_bytes
from elastic.checkpoint.shard import CheckedImage, Shard, read_size
from elastic.errors import RestoreMismatchError
from elastic.runs.parallel import in_parallel
from elastic.runs.storage import Folder


class Transfer(NamedTuple):
    """Fills `into`, a flat byte view, from `skip` bytes into a writer's fragment of `key`."""

    key: str
    skip: int
    into: torch.Tensor


class _Target(NamedTuple):
    """Bytes `start` to `stop` of a shard file, and where they go."""

    start: int
    stop: int
    into: torch.Tensor


def load(
    checkpoint: Checkpoint,
    pieces: Sequence[Piece],
    kinds: Collection[str] | None = None,
    copy: Folder | None = None,
) -> None:
    CheckpointReader(checkpoint, copy).load(pieces, kinds)


class RangeReader:
    """Yields named ranges of a state, from wherever `open_shard` finds its shards. Threads may share one."""

    def __init__(
        self, where: str, layout: Layout, open_shard: Callable[[int], CheckedImage], connections: int
    ) -> None:
        self._where, self._layout = where, layout
        self._open_shard, self._connections = open_shard, connections
        self._shards: dict[int, CheckedImage] = {}
        self._opening = threading.Lock()

    def load(self, pieces: Sequence[Piece], kinds: Collection[str] | None = None) -> None:
        """Fill the pieces in place. They must name every tensor of `kinds` (default: all) and no other."""
        self.check_fit(pieces, kinds)
        self.read(pieces)

    def read(self, pieces: Sequence[Piece]) -> None:
        """Fill the pieces in place, with one read at a time in memory for each connection."""
        plan, connections = plan_transfers(self._layout, pieces), self._connections
        self._open(plan.keys())
        longest, reads = read_size(sum(piece.data.nbytes for piece in pieces), connections), []
        for writer, transfers in plan.items():
            shard = self._shards[writer]
            starts = [shard.index.offsets[one.key] + one.skip for one in transfers]
            targets = [
                _Target(at, at + len(one.into), one.into) for at, one in zip(starts, transfers, strict=True)
            ]
            runs = list(shard.reads_for(((one.start, one.stop) for one in targets), longest))
            served = _deal(targets, runs, shard.index.chunk_bytes)
            reads += [(shard, chunks, theirs) for chunks, theirs in zip(runs, served, strict=True)]
        in_parallel(lambda read: _read_into(*read), reads, connections)

    def dtype_of(self, key: str) -> str | None:
        return tensor.dtype if (tensor := self._layout.tensors.get(key)) else None

    def check_fit(self, pieces: Sequence[Piece], kinds: Collection[str] | None) -> None:
        stored = {
            key: (tensor.shape, tensor.dtype)
            for key, tensor in self._layout.tensors.items()
            if kinds is None or key.partition("/")[0] in kinds
        }
        wanted = {piece.key: (piece.shape, piece.dtype) for piece in pieces}
        problems = {
            "missing from the checkpoint": [key for key in wanted if key not in stored],
            "unexpected in the checkpoint": [key for key in stored if key not in wanted],
            "of another shape or type": [
                f"{key} (stored {stored[key]}, now {form})"
                for key, form in wanted.items()
                if stored.get(key, form) != form
            ],
        }
        found = [f"{what}: {_some(keys)}" for what, keys in problems.items() if keys]
        if found:
            raise RestoreMismatchError(
                f"{self._where} does not fit the model as it is now built; " + "; ".join(found)
            )

    def _open(self, writers: Collection[int]) -> None:
        with self._opening:
            unopened = [one for one in writers if one not in self._shards]
            opened = in_parallel(self._open_shard, unopened, self._connections)
            self._shards.update(zip(unopened, opened, strict=True))


class CheckpointReader(RangeReader):
    """`copy` is a nearer folder that may hold some of the shards."""

    def __init__(self, checkpoint: Checkpoint, copy: Folder | None = None) -> None:
        folder, indexes = checkpoint.folder, checkpoint.manifest.indexes
        layout = Layout.model_validate_json(checkpoint.read(LAYOUT))
        super().__init__(
            folder.location, layout, lambda one: Shard(folder, one, indexes[one], copy), folder.connections
        )


def plan_transfers(layout: Layout, pieces: Sequence[Piece]) -> dict[int, list[Transfer]]:
    """What to fetch from each writer."""
    plan = defaultdict(list)
    for piece in pieces:
        width = piece.data.element_size()
        for writer, offset, start, stop in layout.tensors[piece.key].overlaps(piece.start, piece.stop):
            into = piece.data[start - piece.start : stop - piece.start].view(torch.uint8)
            plan[writer].append(Transfer(piece.key, offset * width, into))
    return plan


def _deal(targets: Sequence[_Target], runs: Sequence[range], chunk_bytes: int) -> list[list[_Target]]:
    """For each run of chunks, the targets that it has bytes for."""
    starts = [chunks.start * chunk_bytes for chunks in runs]
    served: list[list[_Target]] = [[] for _ in runs]
    for target in targets:
        for run in range(bisect_right(starts, target.start) - 1, bisect_left(starts, target.stop)):
            served[run].append(target)
    return served


def _read_into(shard: CheckedImage, chunks: range, targets: Sequence[_Target]) -> None:
    data = np.frombuffer(shard.read(chunks), np.uint8)
    first = chunks.start * shard.index.chunk_bytes
    for start, stop, into in targets:
        low, high = max(start, first), min(stop, first + len(data))
        source, target = data[low - first : high - first], into[low - start : high - start]
        if target.is_cpu:
            as_bytes(target)[:] = source
        else:
            target.copy_(torch.from_numpy(source.copy()))


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:6]) + (f" and {len(keys) - 6} more" if len(keys) > 6 else "")
