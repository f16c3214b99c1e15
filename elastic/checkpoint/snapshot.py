"""The short copy that training waits for: a rank's share of the state, laid out as its shard file."""

import json
import weakref
from collections.abc import Sequence
from dataclasses import replace

import torch

from elastic.checkpoint.layout import Layout, StoredTensor, spans_of
from elastic.checkpoint.pieces import Piece, as_bytes
from elastic.ranks import Ranks

_FOR_EVERY_DEVICE = 1
"""CUDA's `cudaHostRegisterPortable`."""


class Snapshot:
    """One buffer, used again and again. One that is given must be `image_bytes` long."""

    def __init__(self, shares: Sequence[Piece], buffer: torch.Tensor | None = None) -> None:
        held = _in_file_order(shares)
        header, self.offsets, size = _plan_file(held)
        on_device = any(piece.data.is_cuda for piece in held)
        self._image = torch.empty(size, dtype=torch.uint8) if buffer is None else buffer
        if on_device:
            _pin(self._image, owner=self)
        self._image[: len(header)] = torch.frombuffer(bytearray(header), dtype=torch.uint8)
        self._stream = torch.cuda.Stream() if on_device else None
        self.pieces = [replace(piece, data=self._slot(piece)) for piece in held]

    def take(self, shares: Sequence[Piece]) -> None:
        """Copy the state. From a GPU this only queues the copy, which overlaps the next forward pass."""
        live = {piece.key: piece.data for piece in shares}
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        for piece in self.pieces:
            # A forward pass may change a buffer, so those cannot be left in the queue.
            if self._stream is None or piece.kind == "buffer":
                piece.data.copy_(live[piece.key])
            else:
                with torch.cuda.stream(self._stream):
                    piece.data.copy_(live[piece.key], non_blocking=True)

    def settle(self) -> None:
        """Wait for a queued copy. Call it before reading the snapshot, and before changing the state."""
        if self._stream is not None:
            self._stream.synchronize()

    @property
    def image(self) -> memoryview:
        return as_bytes(self._image).data

    def first_non_finite(self) -> str | None:
        """Buffers are exempt: masks hold infinities on purpose."""
        for piece in self.pieces:
            if piece.kind != "buffer" and not all(bound.isfinite() for bound in torch.aminmax(piece.data)):
                return piece.key
        return None

    def _slot(self, piece: Piece) -> torch.Tensor:
        offset = self.offsets[piece.key]
        return self._image[offset : offset + piece.data.nbytes].view(piece.data.dtype)


def image_bytes(shares: Sequence[Piece]) -> int:
    return _plan_file(_in_file_order(shares))[2]


def layout_of(shares: Sequence[Piece], ranks: Ranks) -> bytes:
    """The JSON of the layout that all ranks' snapshots have. It is a collective, and only rank 0 gets any."""
    ranges = torch.zeros(len(shares), ranks.size, 2, dtype=torch.int64)
    ranges[:, ranks.rank] = torch.tensor([(piece.start, len(piece.data)) for piece in shares])
    ranges = ranks.sum(ranges)
    if not ranks.leads:
        return b""
    tensors, known = {}, {}
    for piece, held in zip(shares, ranges.numpy(), strict=True):
        # A model has thousands of tensors, and few ways in which they are cut.
        if (cut := (piece.shape, held.tobytes())) not in known:
            known[cut] = spans_of(piece.shape, held.tolist())
        tensors[piece.key] = StoredTensor(shape=piece.shape, dtype=piece.dtype, spans=known[cut])
    return Layout(tensors=tensors).model_dump_json().encode()


def _in_file_order(shares: Sequence[Piece]) -> list[Piece]:
    """Widest types first, so that every tensor is aligned with no padding, which safetensors forbids."""
    return sorted((piece for piece in shares if len(piece.data)), key=lambda p: -p.data.element_size())


def _pin(buffer: torch.Tensor, owner: object) -> None:
    """For as long as `owner` lives. PyTorch would round its own pinned memory up to a power of two."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, _FOR_EVERY_DEVICE))
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False


def _plan_file(pieces: Sequence[Piece]) -> tuple[bytes, dict[str, int], int]:
    """The safetensors header, each tensor's offset in the file, and the file's size."""
    entries, starts, end = {}, {}, 0
    for piece in pieces:
        starts[piece.key], end = end, end + piece.data.nbytes
        entries[piece.key] = {
            "dtype": piece.dtype,
            "shape": [len(piece.data)],
            "data_offsets": [starts[piece.key], end],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    header = len(text).to_bytes(8, "little") + text
    return header, {key: len(header) + start for key, start in starts.items()}, len(header) + end
