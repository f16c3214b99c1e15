"""Reading the ranges that one rank needs, whichever workers and ZeRO stage wrote them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from elastic.checkpoint.catalog import Checkpoint
from elastic.checkpoint.layout import LAYOUT, Layout
from elastic.checkpoint.pieces import Piece, as_bytes
from elastic.checkpoint.shard import Shard
from elastic.errors import RestoreMismatchError
from elastic.runs.storage import Folder

_READERS = 4


class Transfer(NamedTuple):
    """Fills `into`, a flat byte view, from `skip` bytes into a writer's fragment of `key`."""

    key: str
    skip: int
    into: torch.Tensor


def load(
    checkpoint: Checkpoint,
    pieces: Sequence[Piece],
    kinds: Collection[str] | None = None,
    copy: Folder | None = None,
) -> None:
    """Fill the pieces in place. They must name every stored tensor of `kinds` (default: all) and no other.

    `copy` is a nearer folder that may hold some of the shards.
    """
    layout = Layout.model_validate_json(checkpoint.read(LAYOUT))
    _check_fit(checkpoint, layout, pieces, kinds)
    plan = plan_transfers(layout, pieces)
    indexes = checkpoint.manifest.indexes
    with ThreadPoolExecutor(_READERS) as pool:
        shards = pool.map(lambda writer: Shard(checkpoint.folder, writer, indexes[writer], copy), plan)
        reads = []
        for shard, transfers in zip(shards, plan.values(), strict=True):
            targets = [(shard.index.offsets[one.key] + one.skip, one.into) for one in transfers]
            for chunks in shard.reads_for((at, at + len(into)) for at, into in targets):
                reads.append((shard, chunks, targets))
        list(pool.map(lambda read: _read_into(*read), reads))


def plan_transfers(layout: Layout, pieces: Sequence[Piece]) -> dict[int, list[Transfer]]:
    """What to fetch from each writer."""
    plan = defaultdict(list)
    for piece in pieces:
        width = piece.data.element_size()
        for writer, offset, start, stop in layout.tensors[piece.key].overlaps(piece.start, piece.stop):
            into = piece.data[start - piece.start : stop - piece.start].view(torch.uint8)
            plan[writer].append(Transfer(piece.key, offset * width, into))
    return plan


def _read_into(shard: Shard, chunks: range, targets: Sequence[tuple[int, torch.Tensor]]) -> None:
    data = np.frombuffer(shard.read(chunks), np.uint8)
    first = chunks.start * shard.index.chunk_bytes
    for at, into in targets:
        low, high = max(at, first), min(at + into.numel(), first + len(data))
        if low >= high:
            continue
        source, target = data[low - first : high - first], into[low - at : high - at]
        if target.is_cpu:
            as_bytes(target)[:] = source
        else:
            target.copy_(torch.from_numpy(source.copy()))


def _check_fit(
    checkpoint: Checkpoint, layout: Layout, pieces: Sequence[Piece], kinds: Collection[str] | None
) -> None:
    stored = {
        key: (tensor.shape, tensor.dtype)
        for key, tensor in layout.tensors.items()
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
            f"{checkpoint.folder.location} does not fit the model as it is now built; {'; '.join(found)}"
        )


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:6]) + (f" and {len(keys) - 6} more" if len(keys) > 6 else "")
