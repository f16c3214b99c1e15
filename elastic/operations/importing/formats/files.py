"""Ranges of a source's files, on a disk or in a bucket, and the tensors that lie in them."""

import io
import json
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from elastic.errors import InputError
from elastic.models.lazy import LazyTensor
from elastic.models.saving import STORED_TYPES
from elastic.operations.importing.formats.foreign import IncompleteError
from elastic.runs.storage import Folder

_LONGEST_HEADER = 100 << 20


@dataclass(frozen=True)
class Region:
    """A file, or a part of one."""

    folder: Folder
    name: str
    offset: int
    size: int

    @classmethod
    def of(cls, folder: Folder, name: str) -> "Region":
        try:
            return cls(folder, name, 0, folder.size(name))
        except FileNotFoundError:
            raise IncompleteError(f"{folder / name} is missing, so the checkpoint is not whole") from None

    def __str__(self) -> str:
        return (self.folder / self.name).location

    def part(self, offset: int, size: int) -> "Region":
        if min(offset, size) < 0 or offset + size > self.size:
            raise self.cut_short()
        return replace(self, offset=self.offset + offset, size=size)

    def read(self) -> bytes:
        try:
            data = self.folder.read_range(self.name, self.offset, self.size) if self.size else b""
        except FileNotFoundError:
            raise InputError(f"{self} was deleted while it was read; stop what writes there") from None
        if len(data) != self.size:
            raise self.cut_short()
        return data

    def json(self) -> dict[str, Any]:
        try:
            return {**json.loads(self.read())}
        except (ValueError, TypeError, RecursionError) as error:
            raise IncompleteError(f"{self} is not a whole JSON object: {error}") from None

    def cut_short(self) -> IncompleteError:
        return IncompleteError(f"{self} is cut short or damaged; choose another checkpoint")


class RegionReader(io.RawIOBase):
    """A region as a file, for libraries that want one."""

    def __init__(self, region: Region) -> None:
        self._region, self._position = region, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._region.size)[whence]
        if position < 0:
            raise OSError("before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._region.size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        data = self._region.part(self._position, size).read() if size else b""
        self._position += size
        return data


def stored_tensor(shape: Sequence[int], dtype: torch.dtype, region: Callable[[], Region]) -> LazyTensor:
    """A tensor whose elements lie in order from the start of `region`."""

    def read(start: int, stop: int) -> Tensor:
        data = region().part(start * dtype.itemsize, (stop - start) * dtype.itemsize).read()
        return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)

    return LazyTensor(tuple(shape), dtype, read)


def cut(flat: LazyTensor, offset: int, shape: Sequence[int]) -> LazyTensor:
    if offset < 0 or offset + math.prod(shape) > flat.numel:
        raise ValueError(f"a tensor of shape {tuple(shape)} does not fit in its {flat.numel:,} elements")
    return LazyTensor(tuple(shape), flat.dtype, lambda start, stop: flat.read(offset + start, offset + stop))


def joined(parts: Sequence[LazyTensor]) -> LazyTensor:
    """The flat tensor that has these end to end."""
    starts, dtype = [*accumulate((part.numel for part in parts), initial=0)], parts[0].dtype

    def read(start: int, stop: int) -> Tensor:
        values, place = torch.empty(stop - start, dtype=dtype), bisect_right(starts, start) - 1
        while starts[place] < stop:
            first = starts[place]
            low, high = max(start, first), min(stop, starts[place + 1])
            values[low - start : high - start] = parts[place].read(low - first, high - first)
            place += 1
        return values

    return LazyTensor((starts[-1],), dtype, read)


def read_safetensors(file: Region) -> dict[str, LazyTensor]:
    length = int.from_bytes(file.part(0, 8).read(), "little")
    if length > _LONGEST_HEADER:
        raise file.cut_short()
    header = file.part(8, length).json()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        region = file.part(8 + length + start, stop - start)
        tensors[name] = stored_tensor(
            entry["shape"], STORED_TYPES[entry["dtype"]], partial(lambda same: same, region)
        )
    return tensors
