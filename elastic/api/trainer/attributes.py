"""The state of `TrainerCallback`s, which is whatever they have changed among their own attributes."""

import sys
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_callback import CallbackHandler, ExportableState

from elastic.cluster.worker.shipping import is_installed

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "deque": deque}
_STATE = list | dict | set | deque | tuple | Tensor | np.ndarray | nn.Module
_MOST_ELEMENTS = 10_000
_DEEPEST = 2


class _UnstorableError(Exception):
    pass


class Attributes:
    """What a callback was made with is left out, so that a script that is edited has the last word."""

    def __init__(self, callbacks: Sequence[object]) -> None:
        self._callbacks = _by_name(callbacks)
        self._first = {path: _stored(value) for path, value in self._values()}
        self.lost: set[str] = set()
        """Those that have changed, and cannot be stored."""

    def dump(self) -> dict[str, Any]:
        changed = {}
        for path, value in self._values():
            stored = _stored(value)
            if path in self._first and stored == self._first[path]:
                continue
            if not isinstance(stored, tuple):
                self._first.pop(path, None)  # It may change back, after on_train_begin has set it again.
                changed[path] = stored
            elif isinstance(value, _STATE):
                self.lost.add(path)
        return changed

    def with_handles(self) -> list[str]:
        """The callbacks that have gained something that only this process has, such as an open file."""
        gained = (
            path.partition(".")[0]
            for path, value in self._values()
            if isinstance(stored := _stored(value), tuple)
            and stored != self._first.get(path)
            and not isinstance(value, _STATE)
        )
        return sorted(set(gained))

    def load(self, changed: Mapping[str, Any]) -> None:
        for path, stored in changed.items():
            first, *middle, name = path.split(".")
            holder = self._callbacks.get(first)
            for part in middle:
                holder = getattr(holder, part, None)
            if holder is not None:
                self._first.pop(path, None)
                _assign(holder, name, _decode(stored))

    def _values(self) -> Iterator[tuple[str, Any]]:
        for name, callback in self._callbacks.items():
            if isinstance(callback, ExportableState):
                yield from ((f"{name}.{key}", one) for key, one in callback.state()["attributes"].items())
            elif not type(callback).__module__.startswith("transformers."):
                yield from _within(name, callback, _DEEPEST)


@contextmanager
def heard_by(handler: CallbackHandler, names: Collection[str], *, others: bool = False) -> Iterator[None]:
    """Meanwhile events reach only the callbacks of these names, or only the others."""
    everyone = handler.callbacks
    handler.callbacks = [one for name, one in _by_name(everyone).items() if (name in names) != others]
    try:
        yield
    finally:
        handler.callbacks = everyone


def _by_name(callbacks: Sequence[Any]) -> dict[str, Any]:
    seen, named = Counter[str](), {}
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        named[name + (f"#{seen[name]}" if seen[name] > 1 else "")] = callback
    return named


def _within(path: str, holder: object, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(holder, "__dict__", {}).items():
        if depth and _is_a_helper(value):
            yield from _within(f"{path}.{name}", value, depth - 1)
        else:
            yield f"{path}.{name}", value


def _is_a_helper(value: object) -> bool:
    """An object of the script's own class, such as a running mean, that is neither a model nor data."""
    if isinstance(value, nn.Module | Trainer) or hasattr(value, "__getitem__"):
        return False
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (file is not None and not is_installed(Path(file)))


def _assign(holder: Any, name: str, value: Any) -> None:
    """A collection is refilled, since the script may hold it too, and it may have a limit or a default."""
    present = getattr(holder, name, None)
    if isinstance(present, list | deque | dict | set) and isinstance(present, type(value)):
        present.clear()
        (present.extend if isinstance(present, list | deque) else present.update)(value)
    else:
        setattr(holder, name, value)


def _stored(value: Any) -> Any:
    """JSON, or else a tuple that changes when the value is replaced or grows."""
    try:
        return _encode(value)
    except (_UnstorableError, RecursionError):
        return id(value), len(value) if isinstance(value, list | dict | set | deque) else 0


def _encode(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return list(map(_encode, value))
    if isinstance(value, dict):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if _COLLECTIONS.get(type(value).__name__) is type(value):
        return {type(value).__name__: list(map(_encode, value))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= _MOST_ELEMENTS:
        return {"array": [value.tolist(), value.dtype.name]}
    if type(value) is Tensor and not value.is_meta and value.numel() <= _MOST_ELEMENTS:
        return {"tensor": [value.tolist(), str(value.dtype).removeprefix("torch.")]}
    raise _UnstorableError


def _decode(stored: Any) -> Any:
    if isinstance(stored, list):
        return list(map(_decode, stored))
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == "array":
        return np.array(*content)
    if kind == "tensor":
        return torch.tensor(content[0], dtype=getattr(torch, content[1]))
    return {"dict": dict, **_COLLECTIONS}[kind](map(_decode, content))
