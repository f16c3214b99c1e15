"""Any cut of the state can be read back as any other."""

import tempfile
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from elastic.checkpoint import shard as shard_module
from elastic.checkpoint.catalog import Checkpoint
from elastic.checkpoint.digest import partial_digest, state_digest
from elastic.checkpoint.layout import LAYOUT, Layout, StoredTensor, even_share, spans_of
from elastic.checkpoint.load import load
from elastic.checkpoint.manifest import checksum
from elastic.checkpoint.pieces import Piece
from elastic.checkpoint.shard import ShardIndex, index_file, shard_file
from elastic.checkpoint.snapshot import Snapshot
from elastic.errors import DamagedCheckpointError
from elastic.runs.storage import Folder

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8]


@st.composite
def states(draw, longest=70):
    sizes = draw(st.lists(st.integers(0, longest), min_size=1, max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    return {
        f"t{number}": (torch.rand(size, generator=generator) * 200 + 1).to(draw(st.sampled_from(DTYPES)))
        for number, size in enumerate(sizes)
    }


def cut(state, data):
    """Each rank's pieces: cut anywhere, and dealt out in any order, as round-robin partitions are."""
    ranks = data.draw(st.integers(1, 5))
    pieces = [[] for _ in range(ranks)]
    for name, tensor in state.items():
        marks = data.draw(st.lists(st.integers(0, len(tensor)), min_size=ranks - 1, max_size=ranks - 1))
        ranges = data.draw(st.permutations(list(pairwise([0, *sorted(marks), len(tensor)]))))
        for held, (start, stop) in zip(pieces, ranges, strict=True):
            held.append(Piece("weight", name, (len(tensor),), start, tensor[start:stop].clone()))
    return pieces


def write(path, ranks):
    folder, indexes = Folder(path), []
    for rank, pieces in enumerate(ranks):
        snapshot = Snapshot(pieces)
        snapshot.take(pieces)
        index = ShardIndex.of(snapshot.image, snapshot.offsets).model_dump_json().encode()
        folder.write(shard_file(rank), [snapshot.image], durable=False)
        folder.write(index_file(rank), index, durable=False)
        indexes.append(checksum(index))
    tensors = {
        held[0].key: StoredTensor(
            shape=held[0].shape,
            dtype=held[0].dtype,
            spans=spans_of(held[0].shape, [(piece.start, len(piece.data)) for piece in held]),
        )
        for held in zip(*ranks, strict=True)
    }
    layout = Layout(tensors=tensors).model_dump_json().encode()
    folder.write(LAYOUT, layout, durable=False)
    return Checkpoint(folder, SimpleNamespace(indexes=indexes, files={LAYOUT: checksum(layout)}))


@settings(max_examples=60)
@given(states(), st.data(), st.sampled_from([7, 64, 1 << 20]))
def test_what_any_ranks_wrote_any_others_read(state, data, chunk_bytes):
    with tempfile.TemporaryDirectory() as path, pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_module, "CHUNK_BYTES", chunk_bytes)
        checkpoint = write(path, cut(state, data))
        for pieces in cut({name: torch.zeros_like(tensor) for name, tensor in state.items()}, data):
            load(checkpoint, pieces)
            for piece in pieces:
                assert torch.equal(piece.data, state[piece.name][piece.start : piece.stop])


def test_a_shard_is_plain_safetensors(tmp_path):
    state = {str(dtype): torch.arange(5).to(dtype) for dtype in DTYPES}
    write(tmp_path, [[Piece.whole("weight", name, tensor) for name, tensor in state.items()]])
    expected = {f"weight/{name}": tensor for name, tensor in state.items()}
    torch.testing.assert_close(load_file(tmp_path / shard_file(0)), expected)


def test_a_reader_touches_only_the_chunks_that_it_needs(tmp_path):
    values = torch.arange(1 << 20, dtype=torch.float32)
    checkpoint = write(tmp_path, [[Piece.whole("weight", "w", values)]])
    with (tmp_path / shard_file(0)).open("r+b") as file:
        file.seek(-5, 2)
        file.write(b"\xff")
    front = Piece("weight", "w", (1 << 20,), 10, torch.empty(1 << 19))
    load(checkpoint, [front])
    assert torch.equal(front.data, values[10 : front.stop])
    with pytest.raises(DamagedCheckpointError, match="shard-00000"):
        load(checkpoint, [Piece.whole("weight", "w", torch.empty(1 << 20))])


def test_a_nearer_copy_is_used_only_while_it_is_sound(tmp_path):
    pieces, into = (
        [[Piece.whole("weight", "w", torch.arange(99.0))]],
        Piece.whole("weight", "w", torch.zeros(99)),
    )
    checkpoint, copy = write(tmp_path / "stored", pieces), write(tmp_path / "copy", pieces).folder
    stored = checkpoint.folder.read(shard_file(0))
    checkpoint.folder.delete(shard_file(0))
    load(checkpoint, [into], copy=copy)
    assert into.data[98] == 98

    checkpoint.folder.write(shard_file(0), stored)
    copy.write(shard_file(0), stored[:-4] + bytes(4))
    load(checkpoint, [into], copy=copy)
    assert into.data[98] == 98


@pytest.mark.parametrize("ranges", [[(0, 4), (5, 5)], [(0, 6), (5, 5)], [(0, 5), (5, 4)], [(0, 10), (0, 10)]])
def test_fragments_with_a_gap_or_an_overlap_are_never_saved(ranges):
    with pytest.raises(ValueError, match="do not tile"):
        spans_of((10,), ranges)


def test_a_tensor_cut_among_1024_ranks_takes_two_spans():
    size = 8192 * 28672 + 5
    shares = (even_share(size, rank, 1024) for rank in range(1024))
    assert len(spans_of((size,), [(start, stop - start) for start, stop in shares])) == 2


def digest_of(ranks, updates=1):
    return state_digest(map(partial_digest, ranks), ranks[0], {"updates": updates})


def whole(state, kind="weight"):
    return [[Piece.whole(kind, name, tensor) for name, tensor in state.items()]]


@given(states(longest=70_000), st.data())
def test_the_digest_does_not_depend_on_the_cut(state, data):
    assert digest_of(cut(state, data)) == digest_of(whole(state))


@given(st.integers(0, 69_999), st.integers(0, 69_999), st.integers(0, 31))
def test_the_digest_sees_one_bit_and_any_swap(here, there, bit):
    values = torch.arange(70_000.0)
    flipped, swapped = values.clone(), values.clone()
    flipped.numpy().view(np.uint32)[here] ^= np.uint32(1 << bit)
    swapped[[here, there]] = values[[there, here]]
    original = digest_of(whole({"w": values}))
    assert digest_of(whole({"w": flipped})) != original
    assert (digest_of(whole({"w": swapped})) != original) == (here != there)


def test_the_digest_is_keyed_by_name_kind_and_scalars():
    a, b = torch.ones(4), torch.zeros(4)
    digests = [
        digest_of(whole({"a": a, "b": b})),
        digest_of(whole({"a": b, "b": a})),
        digest_of(whole({"a": a, "b": b}, "exp_avg")),
        digest_of(whole({"a": a, "b": b}), updates=2),
        digest_of(whole({"a": a})),
    ]
    assert len(set(digests)) == 5
