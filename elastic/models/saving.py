"""Writing a model's weights a block at a time. The files are those that the libraries would write."""

import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from elastic.checkpoint.pieces import as_bytes
from elastic.models.lazy import LazyTensor, blocks

STORED_TYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
"""By their names in a safetensors file, in the order in which it holds them."""
_NAMES = {dtype: name for name, dtype in STORED_TYPES.items()}
_WEIGHTS = "model.safetensors"
_READERS = 2
"""One block is written while the next is read. Each read already uses all of a bucket's connections."""


def save_pretrained(
    model: PreTrainedModel,
    folder: Path,
    state_dict: Mapping[str, Tensor] | None = None,
    max_shard_size: int | str = "50GB",
) -> None:
    """As `model.save_pretrained`, for a model whose weights may not have been read yet."""
    model.save_pretrained(folder, state_dict={})
    # The steps that it takes before writing. It offers no other way to the list of keys that it leaves out.
    ignored = model._keys_to_ignore_on_save or ()
    state = {name: value for name, value in (state_dict or model.state_dict()).items() if name not in ignored}
    hollow = {name: torch.empty(value.shape, device="meta") for name, value in state.items()}
    untied = {name: state[name] for name in remove_tied_weights_from_state_dict(hollow, model)}
    tensors = {name: LazyTensor.of(value) for name, value in revert_weight_conversion(model, untied).items()}

    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=_WEIGHTS.replace(".", "{suffix}."),
        max_shard_size=max_shard_size,
    )
    for file, names in split.filename_to_tensors.items():
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
    if split.is_sharded:
        metadata = {"total_parameters": model.num_parameters(), **split.metadata}
        index = {"metadata": metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{_WEIGHTS}.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def save_module(model: nn.Module, folder: Path) -> None:
    """As `safetensors.torch.save_model`: a shared tensor is stored once, and the metadata has its aliases."""
    state = sorted(model.state_dict(keep_vars=True).items())
    kept = {id(value): name for name, value in reversed(state)}
    aliases = {name: kept[id(value)] for name, value in state if name != kept[id(value)]}
    save_file({name: value for name, value in state if name not in aliases}, folder / _WEIGHTS, aliases)


def save_file(
    values: Mapping[str, Tensor | LazyTensor], path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    """As `safetensors.torch.save_file`, which needs every tensor in memory at once."""
    tensors = {name: LazyTensor.of(value) for name, value in values.items()}
    header, offsets = lay_out(tensors, metadata)
    with path.open("wb", buffering=0) as file:
        file.write(header)
        write_tensors(file.fileno(), [(offset, tensors[name]) for name, offset in offsets.items()])


def lay_out(
    tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """The start of a safetensors file, and each tensor's offset in the file, in order."""
    names = sorted(tensors, key=lambda name: (list(_NAMES).index(tensors[name].dtype), name))
    starts = list(accumulate((tensors[name].nbytes for name in names), initial=0))
    entries = {
        name: {
            "dtype": _NAMES[tensors[name].dtype],
            "shape": tensors[name].shape,
            "data_offsets": starts[number : number + 2],
        }
        for number, name in enumerate(names)
    }
    described = {"__metadata__": metadata, **entries} if metadata else entries
    header = json.dumps(described, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    return header, {name: len(header) + start for name, start in zip(names, starts, strict=False)}


def write_tensors(descriptor: int, places: Sequence[tuple[int, LazyTensor]]) -> None:
    """Write each tensor at its offset, in blocks that are a small part of the whole."""
    total = sum(tensor.numel for _, tensor in places)
    length = min(max(total // 512, 1 << 18), 1 << 24)

    def write(offset: int, tensor: LazyTensor, start: int, stop: int) -> None:
        data, at = as_bytes(tensor.read(start, stop)).data, offset + start * tensor.dtype.itemsize
        while data:
            written = os.pwrite(descriptor, data, at)
            data, at = data[written:], at + written

    work = [
        (offset, tensor, *block) for offset, tensor in places for block in blocks(0, tensor.numel, length)
    ]
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(lambda one: write(*one), work))
