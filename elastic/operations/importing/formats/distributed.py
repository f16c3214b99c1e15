"""A folder of `torch.distributed.checkpoint`, as FSDP writes it.

Its pickled `.metadata` lists each tensor's chunks, and each chunk is a `torch.save` inside one rank's file.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from elastic.errors import InputError
from elastic.models.lazy import LazyTensor
from elastic.operations.importing.formats.files import Region, cut, joined
from elastic.operations.importing.formats.nested import is_wanted
from elastic.operations.importing.formats.pickles import load_pickle, load_torch
from elastic.runs.storage import Folder

METADATA = ".metadata"
_OPEN_CHUNKS = 1024


class _Chunk(NamedTuple):
    offsets: tuple[int, ...]
    tensor: LazyTensor


def read_distributed(folder: Folder) -> dict[Any, Any]:
    """The nested state dict that was saved, in which a list is a dict by position."""
    metadata = load_pickle(Region.of(folder, METADATA)).state
    file, opened = cache(partial(Region.of, folder)), lru_cache(_OPEN_CHUNKS)(load_torch)
    regions = {}
    for index, place in metadata["storage_data"].items():
        if place.state.get("transform_descriptors"):
            raise InputError(f"{folder} is compressed or otherwise transformed; save it with no extensions")
        region = file(place.state["relative_path"]).part(place.state["offset"], place.state["length"])
        regions[index.state["fqn"], index.state.get("offset")] = region

    tree: dict[Any, Any] = {}
    for key, entry in metadata["state_dict_metadata"].items():
        path = (metadata.get("planner_data") or {}).get(key, (key,))
        if entry.name.endswith(".TensorStorageMetadata"):
            chunks = [
                _chunk(chunk.state, _dtype(entry.state), regions[key, chunk.state["offsets"]], opened)
                for chunk in entry.state["chunks"]
                if all(chunk.state["sizes"])
            ]
            value = _assembled(f"{key} in {folder}", entry.state["size"], _dtype(entry.state), chunks)
        elif is_wanted(path):
            value = load_torch(regions[key, None])
        else:
            continue
        node = tree
        for part in path[:-1]:
            node = node.setdefault(part, {})
        node[path[-1]] = value
    return tree


def _dtype(entry: dict[str, Any]) -> torch.dtype:
    properties = entry["properties"].state
    return properties["dtype"] if isinstance(properties, dict) else properties[0]


def _chunk(entry: dict[str, Any], dtype: torch.dtype, region: Region, opened: Callable[..., Any]) -> _Chunk:
    """Its archive is opened when it is first read, since there may be millions."""

    def read(start: int, stop: int) -> Tensor:
        stored = opened(region)
        if not isinstance(stored, LazyTensor) or stored.numel != math.prod(entry["sizes"]):
            raise region.cut_short()
        return stored.read(start, stop)

    return _Chunk(entry["offsets"], LazyTensor(entry["sizes"], dtype, read))


def _assembled(what: str, shape: Sequence[int], dtype: torch.dtype, chunks: list[_Chunk]) -> LazyTensor:
    chunks.sort(key=lambda chunk: chunk.offsets)
    if sum(chunk.tensor.numel for chunk in chunks) != math.prod(shape):
        raise InputError(f"the chunks of {what} do not make up its shape, {tuple(shape)}")
    rows = accumulate((chunk.tensor.shape[0] for chunk in chunks), initial=0)
    if len(chunks) == 1 or (
        chunks and all(chunk.offsets == (next(rows), *[0] * len(shape[1:])) for chunk in chunks)
    ):
        return cut(joined([chunk.tensor for chunk in chunks]), 0, shape)

    def whole() -> Tensor:
        """Tensor parallelism cuts columns too. A gap is left as NaN, which the import refuses."""
        value = torch.full(shape, math.nan if dtype.is_floating_point else 0, dtype=dtype)
        for offsets, tensor in chunks:
            place = tuple(slice(at, at + size) for at, size in zip(offsets, tensor.shape, strict=True))
            value[place] = tensor.whole()
        return value

    return LazyTensor.computed(shape, dtype, whole)
