"""The weights that a script's model starts from. They are stored with the run, and read by range."""

import json
from functools import partial

import torch
from torch import Tensor, nn

from elastic.checkpoint.pieces import as_bytes
from elastic.errors import DamagedRunError
from elastic.models.lazy import LazyTensor
from elastic.models.saving import STORED_TYPES, lay_out
from elastic.runs.storage import Folder
from elastic.training.setup.model import persistent_buffers

FILE = "start.safetensors"
_LENGTH_BYTES = 8


def weights_of(model: nn.Module) -> dict[str, LazyTensor]:
    tensors = {**dict(model.named_parameters()), **persistent_buffers(model)}
    return {name: LazyTensor.of(tensor) for name, tensor in tensors.items()}


def store_weights(folder: Folder, model: nn.Module) -> None:
    """The model is on the CPU, and no copy of it is made."""
    weights = weights_of(model)
    header, offsets = lay_out(weights, {"format": "pt"})
    folder.write(FILE, [header, *(as_bytes(weights[name].whole().view(-1)).data for name in offsets)])


def stored_weights(folder: Folder) -> dict[str, LazyTensor]:
    def read(offset: int, dtype: torch.dtype, start: int, stop: int) -> Tensor:
        if start == stop:
            return torch.empty(0, dtype=dtype)
        data = folder.read_range(FILE, offset + start * dtype.itemsize, (stop - start) * dtype.itemsize)
        return torch.frombuffer(bytearray(data), dtype=dtype)

    try:
        size, length = folder.size(FILE), int.from_bytes(folder.read_range(FILE, 0, _LENGTH_BYTES), "little")
        header = json.loads(folder.read_range(FILE, _LENGTH_BYTES, min(length, size)))
        del header["__metadata__"]
        first, weights = _LENGTH_BYTES + length, {}
        if size != first + max(entry["data_offsets"][1] for entry in header.values()):
            raise ValueError("it is not as long as its header says")
        for name, entry in header.items():
            dtype, offset = STORED_TYPES[entry["dtype"]], first + entry["data_offsets"][0]
            weights[name] = LazyTensor(tuple(entry["shape"]), dtype, partial(read, offset, dtype))
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedRunError(
            f"{folder / FILE}, which holds the weights that the run began with, cannot be read: {error}. "
            "Put it back, or choose another output_dir to start a new run"
        ) from error
    return weights
