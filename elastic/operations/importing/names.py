"""Which of our model's tensors each of a source's names means."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from elastic.errors import InputError
from elastic.models.lazy import LazyTensor, Traced
from elastic.models.pretrained import load_traced
from elastic.training.setup.model import ties

_WRAPPERS = re.compile(
    r"^((module|_orig_mod|_forward_module)\.)+|(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\."
)
"""What DDP, `torch.compile`, FSDP and activation checkpointing add to a name."""
_LEFT_OUT_BY_PEFT = re.compile(r"\.(default|modules_to_save)(?=\.|$)")


class Placed(NamedTuple):
    tensors: dict[str, LazyTensor]
    """By our names. A tied weight is under its first."""
    unused: list[str]
    doubles: list[tuple[str, LazyTensor]]
    """Further tensors for a name that already has one, as a tied weight that was saved twice gives."""


class Names:
    def __init__(self, model: nn.Module, saved: Iterable[str]) -> None:
        """`saved` are the names of the source's weights, which may all begin with a wrapper's attribute."""
        self._model = model
        own = {_WRAPPERS.sub("", name): name for name in model.state_dict()}
        tied = ties(model)
        own = {name: tied.get(ours, ours) for name, ours in own.items()}
        self._ours = {_LEFT_OUT_BY_PEFT.sub("", name): ours for name, ours in own.items()} | own
        plain = [_WRAPPERS.sub("", name) for name in saved]
        parts = plain[0].split(".")[:-1] if plain else []
        prefixes = ["".join(f"{part}." for part in parts[:count]) for count in range(len(parts) + 1)]
        self._prefix = max(
            (prefix for prefix in prefixes if all(name.startswith(prefix) for name in plain)),
            key=lambda prefix: sum(name.removeprefix(prefix) in self._ours for name in plain),
        )

    def ours(self, name: str) -> str | None:
        return self._ours.get(self._plain(name))

    def place(self, tensors: Mapping[str, LazyTensor]) -> Placed:
        """Moments go through here too: what `transformers` does to a weight only moves its elements."""
        placed = self._place_by_name(tensors)
        lacks_some = any(name not in placed.tensors for name, _ in self._model.named_parameters())
        if placed.unused and lacks_some and isinstance(self._model, PreTrainedModel):
            converted = self._convert(self._model, tensors)
            if len(converted.tensors) > len(placed.tensors):
                return converted
        return placed

    def _plain(self, name: str) -> str:
        return _WRAPPERS.sub("", name).removeprefix(self._prefix)

    def _place_by_name(self, tensors: Mapping[str, LazyTensor]) -> Placed:
        placed = Placed({}, [], [])
        for name, tensor in tensors.items():
            if (ours := self.ours(name)) is None:
                placed.unused.append(name)
            elif placed.tensors.setdefault(ours, tensor) is not tensor:
                placed.doubles.append((ours, tensor))
        return placed

    def _convert(self, model: PreTrainedModel, tensors: Mapping[str, LazyTensor]) -> Placed:
        """By the rules with which `transformers` renames weights and fuses experts as it loads them."""
        traced = {
            self._plain(name): Traced(one.to(torch.float32) if one.dtype.is_floating_point else one)
            for name, one in tensors.items()
        }
        try:
            loaded, report = load_traced(type(model), copy.deepcopy(model.config), traced)
        except Exception as error:  # Each conversion has errors of its own.
            raise InputError(
                f"its weights cannot be made to fit a {type(model).__name__}: {error}"
            ) from error
        left_out = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        found = {
            name: value.source
            for name, value in loaded.state_dict().items()
            if isinstance(value, Traced) and name not in left_out
        }
        tied = ties(model)
        return Placed(
            {tied.get(name, name): value for name, value in found.items()},
            sorted(report["unexpected_keys"]),
            self._place_by_name(tensors).doubles,
        )
