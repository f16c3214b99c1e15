"""Sending a script's objects to the workers by value. The model goes without its weights."""

import io
import pickle
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import output_capturing

from elastic.errors import ConfigError

_MOST_TABLE_BYTES = 1 << 29
_model: ContextVar[nn.Module] = ContextVar("model")


@dataclass(frozen=True)
class Parcel:
    structure: bytes
    objects: bytes
    """Where they refer to the model or a part of it, they hold only its name."""
    optimizer_class: bytes
    modules: tuple[str, ...]
    """What they import."""

    @classmethod
    def of(
        cls,
        model: nn.Module,
        objects: Mapping[str, Any],
        swaps: Mapping[int, Any] = {},
        optimizer_class: type | None = None,
    ) -> "Parcel":
        """An object whose `id` is in `swaps` stays behind, and the value there takes its place."""
        parts = {id(one): (_part, ("get_submodule", name)) for name, one in model.named_modules()}
        parts |= {id(one): (_part, ("get_parameter", name)) for name, one in model.named_parameters()}
        parts |= {id(one): (_part, ("get_buffer", name)) for name, one in model.named_buffers()}
        empty = {id(one): (_empty, (one.shape, one.dtype, one.requires_grad)) for one in model.parameters()}
        swapped = {key: (_same, (value,)) for key, value in swaps.items()}
        modules: set[str] = set()
        structure = _dump("the model", model, swapped | empty, modules)
        others = _dump("", objects, swapped | parts, modules)
        return cls(
            structure, others, _dump("the optimizer", optimizer_class, {}, modules), tuple(sorted(modules))
        )

    def model(self) -> nn.Module:
        """A new one each time, with its parameters on the meta device."""
        return pickle.loads(self.structure)

    def open(self, model: nn.Module) -> dict[str, Any]:
        token = _model.set(model)
        try:
            return pickle.loads(self.objects)
        finally:
            _model.reset(token)


_Recipes = Mapping[int, tuple[Callable[..., Any], tuple[Any, ...]]]


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, recipes: _Recipes, modules: set[str]) -> None:
        super().__init__(file)
        self._recipes, self._modules, self._table_bytes = recipes, modules, 0

    def reducer_override(self, value: Any) -> Any:
        if recipe := self._recipes.get(id(value)):
            return recipe
        if isinstance(value, ModuleType | FunctionType | type):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            self._modules |= {name.partition(".")[0]} - {"__main__"} if name else set()
        elif isinstance(value, Tensor) and not (value.is_cpu or value.is_meta):
            moved = value.detach().cpu()
            return _same, (
                nn.Parameter(moved, value.requires_grad) if isinstance(value, nn.Parameter) else moved,
            )
        elif isinstance(value, PreTrainedModel):
            return _registered, (type(value), value._can_record_outputs), value.__getstate__()
        elif value is output_capturing._active_collector:
            # The hooks that collect hidden states go by value, and must find the worker's own collector.
            return getattr, (output_capturing, "_active_collector")
        elif (
            (tables := sys.modules.get("datasets.table"))
            and isinstance(value, tables.MemoryMappedTable)
            and self._table_bytes + value.nbytes <= _MOST_TABLE_BYTES
        ):
            # It would go as the path of a cache file, which other nodes may not have.
            self._table_bytes += value.nbytes
            return tables.InMemoryTable, (value.table,)
        return super().reducer_override(value)


def _dump(name: str, value: Any, recipes: _Recipes, modules: set[str]) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file, recipes, modules).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"{_culprit(name, value, recipes, set())} cannot be sent to the workers: {error}. Open files, "
            "connections and locks where they are used, such as in a callback's on_train_begin"
        ) from error
    return file.getvalue()


def _culprit(name: str, value: Any, recipes: _Recipes, seen: set[int]) -> str:
    """The path to the innermost attribute that cannot be pickled."""
    seen.add(id(value))
    if isinstance(value, list | tuple):
        parts = {f"{name}[{number}]": part for number, part in enumerate(value[:100])}
    else:
        named = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        parts = {f"{name}.{key}".lstrip("."): part for key, part in named.items()}
    # What leads back to an outer object would fail for that object's reason.
    around = {**recipes, **dict.fromkeys(seen, (_same, (None,)))}
    for path, part in parts.items():
        try:
            if id(part) not in seen:
                _Pickler(io.BytesIO(), around, set()).dump(part)
        except Exception:
            return _culprit(path, part, recipes, seen)
    return name


def _same(value: Any) -> Any:
    return value


def _part(getter: str, name: str) -> Any:
    return getattr(_model.get(), getter)(name)


def _empty(shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad)


def _registered(kind: Any, outputs: Any) -> PreTrainedModel:
    """Only its constructor registers a model's outputs. Otherwise it would silently give no hidden states."""
    dict.__setitem__(output_capturing._CAN_RECORD_REGISTRY, str(kind), outputs)
    return kind.__new__(kind)
