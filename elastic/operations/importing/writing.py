"""Writing a checkpoint from one process, a shard at a time, as if many workers had."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from threading import Lock
from typing import NamedTuple

import torch

from elastic.checkpoint.catalog import ASSETS
from elastic.checkpoint.digest import partial_digest, state_digest
from elastic.checkpoint.layout import LAYOUT, Layout, Span, StoredTensor
from elastic.checkpoint.manifest import Contents, Manifest, checksum, read_checked
from elastic.checkpoint.pieces import Piece
from elastic.checkpoint.shard import Shard, ShardIndex, index_file, shard_file
from elastic.checkpoint.snapshot import Snapshot
from elastic.errors import InputError
from elastic.models.lazy import LazyTensor
from elastic.runs.parallel import in_parallel
from elastic.runs.storage import Folder

_SMALLEST_SHARD, _LARGEST_SHARD, _SHARDS = 1 << 18, 1 << 29, 32
_AT_ONCE = 2
"""One shard is read while another is written."""


class _Written(NamedTuple):
    index_checksum: str
    size: int
    digest: int


def write_checkpoint(
    folder: Folder,
    contents: Contents,
    tensors: Mapping[tuple[str, str], LazyTensor],
    assets: Mapping[str, bytes],
    progress: Callable[[int, int], None],
) -> Manifest:
    """All but the manifest, which is returned. `tensors` are by kind and name."""
    began, total, done, counting = time.monotonic(), sum(one.nbytes for one in tensors.values()), 0, Lock()
    # The pieces have no memory: they only say what goes where.
    whole = [
        Piece(kind, name, one.shape, 0, torch.empty(one.numel, dtype=one.dtype, device="meta"))
        for (kind, name), one in tensors.items()
    ]
    shards = [*_cut(whole, min(max(total // _SHARDS, _SMALLEST_SHARD), _LARGEST_SHARD))]

    def write(writer: int) -> _Written:
        nonlocal done
        written = _write_shard(folder, writer, shards[writer], tensors)
        with counting:
            done += sum(piece.data.nbytes for piece in shards[writer])
            progress(done, total)
        return written

    written = in_parallel(write, range(len(shards)), _AT_ONCE)
    files = {LAYOUT: _layout(whole, shards).model_dump_json().encode()}
    files |= {ASSETS + name: data for name, data in assets.items()}
    for name, data in files.items():
        _write_checked(folder, name, data)
    return Manifest(
        **dict(contents),
        time=time.time(),
        seconds=time.monotonic() - began,
        digest=state_digest((one.digest for one in written), whole, contents.optimizer),
        size=sum(one.size for one in written),
        indexes=[one.index_checksum for one in written],
        files={name: checksum(data) for name, data in files.items()},
    )


def _cut(whole: list[Piece], size: int) -> Iterator[list[Piece]]:
    shard: list[Piece] = []
    room = size
    for piece in whole:
        start = 0
        while start < len(piece.data):
            if room < piece.data.element_size():
                yield shard
                shard, room = [], size
            data = piece.data[start : start + room // piece.data.element_size()]
            shard.append(replace(piece, start=start, data=data))
            start, room = start + len(data), room - data.nbytes
    yield shard


def _layout(whole: list[Piece], shards: list[list[Piece]]) -> Layout:
    tensors = {piece.key: StoredTensor(shape=piece.shape, dtype=piece.dtype, spans=[]) for piece in whole}
    for writer, pieces in enumerate(shards):
        for piece in pieces:
            tensors[piece.key].spans.append(Span(writer, 1, len(piece.data)))
    return Layout(tensors=tensors)


def _write_shard(
    folder: Folder, writer: int, pieces: list[Piece], tensors: Mapping[tuple[str, str], LazyTensor]
) -> _Written:
    snapshot = Snapshot(pieces)
    for piece in snapshot.pieces:
        tensors[piece.kind, piece.name].copy_to(piece.data, piece.start)
    if key := snapshot.first_non_finite():
        raise InputError(f"its {key} is not finite, so it had diverged or is damaged; choose an earlier one")
    index = ShardIndex.of(snapshot.image, snapshot.offsets).model_dump_json().encode()
    confirmed = folder.write(shard_file(writer), [snapshot.image])
    _write_checked(folder, index_file(writer), index)
    if not confirmed:
        Shard(folder, writer, checksum(index)).verify()
    return _Written(checksum(index), len(snapshot.image), partial_digest(snapshot.pieces))


def _write_checked(folder: Folder, name: str, data: bytes) -> None:
    if not folder.write(name, data):
        read_checked(folder, name, checksum(data))
