"""Which parameters are the matrices of hidden layers. Modules' types and places decide, never their names."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


class Matrices(NamedTuple):
    """A parameter as `count` matrices that lie end to end."""

    count: int  # type: ignore[assignment]
    rows: int
    columns: int
    transposed: bool = False
    """Whether a row stands for an input. In `nn.Linear` it stands for an output."""

    @classmethod
    def of(cls, shape: tuple[int, ...], transposed: bool = False) -> "Matrices":
        return cls(math.prod(shape[:-2]), shape[-2], shape[-1], transposed)


def hidden_matrices(model: nn.Module) -> dict[Tensor, Matrices]:
    """All but embeddings, heads and vectors. A matrix of one row or one column is a vector."""
    ends = [one for one in model.modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag)]
    left_out: set[Tensor] = {
        parameter for module in (*ends, *_heads(model)) for parameter in module.parameters()
    }
    left_out |= {parameter for module in model.modules() for parameter in _adapters_of_experts(module)}
    return {
        parameter: Matrices.of(tuple(parameter.shape), transposed)
        for module in model.modules()
        for parameter, transposed in _own_matrices(module)
        if parameter not in left_out and min(parameter.shape[-2:]) > 1
    }


def _own_matrices(module: nn.Module) -> Iterator[tuple[Tensor, bool]]:
    own = [*module.parameters(recurse=False)]
    if isinstance(module, nn.Linear | Conv1D | nn.MultiheadAttention):
        yield from ((one, isinstance(module, Conv1D)) for one in own if one.ndim == 2)
    elif hasattr(module, "is_transposed") or hasattr(module, "num_experts"):
        # Stacked experts. Where the module does not say how they lie, its first stack takes the hidden state.
        stacks = [one for one in own if one.ndim == 3]
        inputs_first = bool(stacks) and stacks[0].shape[1] == getattr(module, "hidden_size", None)
        yield from ((one, getattr(module, "is_transposed", inputs_first)) for one in stacks)


def _adapters_of_experts(module: nn.Module) -> Iterator[Tensor]:
    """`peft` keeps all experts' factors in two matrices, and interleaves them in the second."""
    if hasattr(module, "base_layer") and getattr(module, "num_experts", 1) > 1:
        adapters = (child for child in module.children() if child is not module.base_layer)
        yield from (parameter for child in adapters for parameter in child.parameters())


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """A `transformers` model's layers outside its stacks of blocks, and the last layer of what wraps it."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            yield from _layers(module, outside=nn.ModuleList)
            if isinstance(head := module.get_output_embeddings(), nn.Module):
                yield head
    yield from [*_layers(model, outside=PreTrainedModel)][-1:]


def _layers(module: nn.Module, outside: type) -> Iterator[nn.Module]:
    """Linear layers in order. One that `peft` has wrapped counts as one, with its adapters."""
    if isinstance(getattr(module, "base_layer", module), nn.Linear | Conv1D):
        yield module
    elif not isinstance(module, outside):
        for child in module.children():
            yield from _layers(child, outside)
