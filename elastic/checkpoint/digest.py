"""A digest of the training state that does not depend on how it is sharded.

Each element's bits are multiplied by an odd number keyed by kind, name and index, and all are added modulo
2**64. Addition has no order, so each rank hashes what it holds. It detects accidents, not forgery.
"""

import json
from collections.abc import Iterable, Mapping

import numpy as np
import xxhash

from elastic.checkpoint.pieces import Piece, as_bytes

_BLOCK = 1 << 15
_MODULUS = 1 << 64
_WINDOW = 1 << 24


def _odd_multipliers() -> np.ndarray:
    """SplitMix64, spelled out because the format must not change with NumPy's generators."""
    mixed = np.arange(1, _BLOCK + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed | np.uint64(1)


_MULTIPLIERS = _odd_multipliers()


def partial_digest(shares: Iterable[Piece]) -> int:
    total = 0
    for piece in shares:
        width = piece.data.element_size()
        # Windows bound the host memory that state on a device takes.
        for offset in range(0, len(piece.data), _WINDOW):
            words = as_bytes(piece.data[offset : offset + _WINDOW]).view(f"<u{min(width, 4)}")
            total += _hash_words(piece.key, (piece.start + offset) * max(width // 4, 1), words)
    return total % _MODULUS


def state_digest(partials: Iterable[int], pieces: Iterable[Piece], scalars: Mapping[str, float]) -> str:
    """The ranks' partial digests, bound to the tensors' names and shapes and the optimizer's scalars."""
    tensors = sorted((piece.key, piece.shape, piece.dtype) for piece in pieces)
    numbers = sorted((name, float(value)) for name, value in scalars.items())
    return xxhash.xxh3_128_hexdigest(json.dumps([sum(partials) % _MODULUS, tensors, numbers]).encode())


def _hash_words(key: str, first: int, words: np.ndarray) -> int:
    total = done = 0
    while done < len(words):
        block, offset = divmod(first + done, _BLOCK)
        part = words[done : done + _BLOCK - offset].astype(np.uint64)
        block_key = xxhash.xxh3_64_intdigest(key.encode(), seed=block) | 1
        total += block_key * int(np.dot(part, _MULTIPLIERS[offset : offset + len(part)]))
        done += len(part)
    return total
