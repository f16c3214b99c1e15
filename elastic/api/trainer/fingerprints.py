"""Noticing that a script's data has changed since its run began, or would differ after a restart."""

import time
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

import numpy as np
import torch
import xxhash

from elastic.api.trainer.batches import Batches
from elastic.checkpoint.pieces import as_bytes
from elastic.data.plan import permuted
from elastic.errors import DataError

_SECONDS = 10.0
_ROWS_AT_ONCE = 64
_DEEPEST = 12


def fingerprint(batches: Batches, earlier: str | None, warn: Callable[[str], None]) -> str:
    """`ROWS:READ:DIGEST`, of the first batch and of as many rows as can be read in a few seconds.

    The rows are spread over the whole set. Given an `earlier` fingerprint, it reads the same ones.
    """
    size, deadline = len(batches.dataset), time.monotonic() + _SECONDS
    wanted = min(size, int(earlier.split(":")[1])) if earlier else size
    digest, read = xxhash.xxh3_64(_first_batch(batches)), 0
    while read < wanted and (earlier or not read or time.monotonic() < deadline):
        indices = [permuted(place, size, 0) for place in range(read, min(read + _ROWS_AT_ONCE, size))]
        _add(digest, batches.rows(indices, "fingerprint", read))
        read += len(indices)
    if read < size and not earlier:
        warn(
            f"{batches.name}: {read:,} of its {size:,} rows could be read in {_SECONDS:.0f} s. On a resume, "
            "a change is noticed if it touches one of those, or the number of rows"
        )
    return f"{size}:{read}:{digest.hexdigest()}"


def difference(earlier: str, now: str) -> str:
    before, after = (int(one.partition(":")[0]) for one in (earlier, now))
    if before != after:
        return f"it had {before:,} rows, and has {after:,}"
    return "its rows, their order or what the collator makes of them are not the same"


def _first_batch(batches: Batches) -> bytes:
    first, again = xxhash.xxh3_64(), xxhash.xxh3_64()
    _add(first, batches.load(0, 0))
    if batches.follows_epochs:
        size = len(batches.dataset)
        batches.indices(1, 0)
        if len(batches.dataset) != size:
            raise DataError(f"set_epoch changes the length of {batches.name}; every epoch must be as long")
    _add(again, batches.load(0, 0))
    if first.digest() != again.digest():
        raise DataError(
            f"{batches.name} gave two different batches for the same rows and the same seed, so a restart "
            "would not see the data that was lost. The data set and the collator must not count their calls, "
            "build on an earlier set_epoch or make unseeded generators; draw from `random`, `numpy.random` "
            "or `torch`, which are seeded for each batch"
        )
    return first.digest()


def _add(digest: Any, value: Any, depth: int = _DEEPEST) -> None:
    """By content alone: nothing that depends on the process, such as an address or a set's order, enters."""

    def note(*plain: Any) -> None:
        digest.update(ascii(plain).encode())

    if isinstance(value, torch.Tensor):
        note(value.dtype, tuple(value.shape))
        digest.update(as_bytes(value.detach().cpu().to_dense().contiguous().view(-1)).data)
    elif value is None or isinstance(value, str | bytes | int | float | np.generic | PathLike):
        note(value.item() if isinstance(value, np.generic) else value)
    elif not depth:
        note(type(value).__name__)
    elif isinstance(value, Mapping):
        _add(digest, [(str(key), value[key]) for key in sorted(value, key=str)], depth - 1)
    elif isinstance(value, list | tuple) and set(map(type, value)) <= {int, float}:
        note(*value)
    elif isinstance(value, list | tuple):
        note(len(value))
        for item in value:
            _add(digest, item, depth - 1)
    elif isinstance(value, set | frozenset):
        _add(digest, sorted(value, key=repr), depth - 1)
    elif hasattr(value, "__array_interface__") or hasattr(value, "__array__"):  # Images too.
        array = np.asarray(value)
        note(array.dtype.str, array.shape)
        if array.dtype.hasobject:
            _add(digest, array.tolist(), depth - 1)
        else:
            digest.update(array.tobytes())
    else:
        public = {name: one for name, one in getattr(value, "__dict__", {}).items() if name[0] != "_"}
        _add(digest, [type(value).__name__, public], min(depth - 1, 4))
