"""Reading what `torch.save` and `pickle` wrote, without importing or calling anything that they name.

`torch.load(weights_only=True)` would refuse most real checkpoints, which hold a loss scaler, a NumPy state or
the script's arguments. It also needs a whole local file, whose pages then count as the process's memory.
Here a tensor becomes a `LazyTensor`, a few containers are built, and any other object is an inert `Record`.
"""

import io
import math
import pickle
import pickletools
import re
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch

from elastic.errors import ElasticError, InputError
from elastic.models.lazy import LazyTensor
from elastic.operations.importing.formats.files import Region, RegionReader, cut, stored_tensor

_ALLOWED = re.compile(
    r"(torch|deepspeed|transformers|accelerate|peft|trl|numpy|omegaconf|pathlib|datetime|typing)\..*|"
    r"argparse\.Namespace|types\.SimpleNamespace|collections\.(deque|Counter)|functools\.partial|"
    r"copy_?reg\._reconstructor|(builtins|__builtin__)\.(bytearray|bytes|complex|range|xrange|slice|getattr)"
)
"""What ordinary checkpoints ask to have called. None of it is: each call becomes a `Record`."""
_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
}
_ZIP_HEADER = struct.Struct("<4s22xHH")
_ZIP_MAGIC = b"PK\x03\x04"


class _CodeError(Exception):
    """The pickle asks for a call that no ordinary checkpoint needs."""


class Record:
    """In place of an object: the name of its class, and what it would have been made from."""

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **options: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # A pickle makes a plain instance with `__new__` alone, so this is reached only by a call.
        if not _ALLOWED.fullmatch(self.name):
            raise _CodeError(self.name)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """The items of a subclass of `dict` or `list` are left out."""

    def extend(self, items: Any) -> None:
        pass

    def append(self, item: Any) -> None:
        pass


def load_pickle(file: Region) -> Any:
    return _load(file, file.read(), {})


def load_torch(file: Region) -> Any:
    """A file of `torch.save`, which is a zip archive of a pickle and of each tensor's bytes."""
    if file.size >= 4 and (start := file.part(0, 4).read()) != _ZIP_MAGIC:
        if start.startswith(b"\x80"):
            raise InputError(
                f"{file} is a bare pickle, or has the format of PyTorch before 1.6; if you trust it, load it "
                "and save it again with torch.save"
            )
        raise InputError(f"{file} is not a file that torch.save wrote")
    try:
        with zipfile.ZipFile(RegionReader(file)) as archive:
            members = {one.filename.partition("/")[2]: one for one in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise file.cut_short() from None
    if "data.pkl" not in members or any(one.compress_type for one in members.values()):
        raise InputError(f"{file} is an archive, but not as torch.save writes one; unpack it first")
    if "byteorder" in members and _content(file, members["byteorder"]).read() != b"little":
        raise InputError(f"{file} was written on a big-endian machine")
    data = _content(file, members["data.pkl"]).read()
    if members["data.pkl"].CRC not in (0, zlib.crc32(data)):  # `torch.save` can be told to leave it out.
        raise file.cut_short()
    return _load(file, data, members)


def _content(file: Region, member: zipfile.ZipInfo) -> Region:
    magic, name, extra = _ZIP_HEADER.unpack(file.part(member.header_offset, _ZIP_HEADER.size).read())
    if magic != _ZIP_MAGIC:
        raise file.cut_short()
    return file.part(member.header_offset + _ZIP_HEADER.size + name + extra, member.file_size)


def _load(file: Region, data: bytes, members: dict[str, zipfile.ZipInfo]) -> Any:
    try:
        _check_sizes(data)
        return _Unpickler(file, data, members).load()
    except _CodeError as error:
        raise InputError(
            f"{file} asks for {error!s:.200} to be called as it is loaded, and no code is ever run from a "
            "checkpoint. If you trust the file, save it again with only tensors, numbers and text"
        ) from None
    except ElasticError:
        raise
    except Exception:  # Unpickling has errors of every kind.
        raise file.cut_short() from None


def _check_sizes(data: bytes) -> None:
    """The unpickler allocates whatever a length or an index says, so one wrong byte could take gigabytes."""
    for opcode, argument, _ in pickletools.genops(data):  # It refuses a length that is past the end.
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > len(data):
            raise ValueError(argument)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Region, data: bytes, members: dict[str, zipfile.ZipInfo]) -> None:
        super().__init__(io.BytesIO(data))
        self._file, self._members = file, members

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module.replace('__builtin__', 'builtins').replace('numpy._core', 'numpy.core')}.{name}"
        if build := _BUILDERS.get(path):
            return lambda *arguments: build(*arguments)  # A pickle can set attributes on what it is given.
        if module in ("torch", "torch.storage"):
            dtype = _STORAGE_TYPES.get(name.removesuffix("Storage")) or vars(torch).get(name)
            if isinstance(dtype, torch.dtype):
                return dtype
        return type("Record", (Record,), {"name": path})

    def persistent_load(self, saved: Any) -> tuple[torch.dtype, int, Callable[[], Region]]:
        _, dtype, key, *_ = saved
        file, member = self._file, self._members[f"data/{key}"]
        return dtype, member.file_size, cache(lambda: _content(file, member))


def _tensor(
    storage: Any, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype | None = None
) -> LazyTensor:
    stored, size, region = storage
    dtype = dtype or stored
    flat = stored_tensor([size // dtype.itemsize], dtype, region)
    dense = [math.prod(shape[place + 1 :]) for place in range(len(shape))]
    if 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True)):
        return cut(flat, offset if all(shape) else 0, shape)
    span = cut(flat, offset, [1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))])
    return LazyTensor.computed(shape, dtype, lambda: span.whole().as_strided(shape, strides))


def _numpy_scalar(dtype: Record, data: bytes) -> Any:
    code = dtype.arguments[0]
    return np.frombuffer(data, code).item() if re.fullmatch(r"[biuf]\d", code) else None


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor_v2": lambda *given: _tensor(*given[:4]),
    "torch._utils._rebuild_tensor_v3": lambda *given: _tensor(
        given[0], given[1], given[2], given[3], given[6]
    ),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, state: build(*arguments),
}
