"""The state that the config's optimizer keeps, taken from the source's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from elastic.checkpoint.pieces import Piece
from elastic.errors import InputError
from elastic.models.lazy import LazyTensor
from elastic.operations.importing.formats.foreign import Foreign, number, some
from elastic.operations.importing.names import Names
from elastic.ranks import Ranks
from elastic.tasks.base import Task
from elastic.training.optim.plan import OptimizerPlan

ByParameter = Mapping[str, Mapping[str, Any]]

_OTHER_NAMES = {
    "exp_avg": "state1",
    "exp_avg_sq": "state2",
    "exp_avg_sq_column": "exp_avg_sq_col",
    "exp_avg_sq_full": "exp_avg_sq",
}
"""What the 32-bit optimizers of `bitsandbytes`, and the Adafactor of `transformers`, call our moments."""
_DERIVED = ("step", "RMS")


class Moments(NamedTuple):
    tensors: dict[tuple[str, str], LazyTensor]
    """By kind and name."""
    warnings: list[str]


def refuse_other_optimizers(foreign: Foreign, task: Task) -> None:
    for own in foreign.state.values():
        tensors = [one for entry, one in own.items() if isinstance(one, LazyTensor) and entry != "step"]
        is_packed = any("quant" in entry or entry.startswith(("qmap", "absmax")) for entry in own)
        if is_packed or any(one.dtype.itemsize == 1 for one in tensors):
            raise InputError(
                "its optimizer's state is quantised, as that of an 8-bit optimizer is, and only a state in "
                "16 or 32 bits can be imported. To start a new run from its weights, give it as model.name"
            )
    for option in ("amsgrad", "maximize"):
        is_on = any(group.settings.get(option) is True for group in foreign.groups)
        if is_on and not task.config.optimizer.options.get(option):
            raise InputError(
                f"its optimizer has {option} on; name its class as optimizer.type, such as "
                f"torch.optim:AdamW, and set optimizer.options.{option}=true"
            )


def match_moments(
    state: ByParameter,
    settings: ByParameter,
    optimized: Collection[str],
    names: Names,
    task: Task,
    model: nn.Module,
) -> Moments:
    """`state` is by the source's names and `settings` by ours. `optimized` may have state or not."""
    trainable = {name: one for name, one in model.named_parameters() if one.requires_grad}
    pieces = _pieces(task, model, trainable)
    scalars = [piece for piece in pieces if piece.kind == "scalar"]
    found = _by_entry(state, names, {*_DERIVED, *(one.name.removeprefix("state.") for one in scalars)})
    _refuse_overwritten(found.get("exp_avg", {}), found.get("exp_avg_sq", {}))
    with_state = {name for own in found.values() for name in own}
    moments, used = Moments({}, []), set()
    idle: dict[str, None] = {}
    for piece in (piece for piece in pieces if piece.kind != "scalar"):
        kind = piece.kind.removeprefix("state.")  # As the state of a user's class is stored.
        entry = next(
            (one for one in (kind, _OTHER_NAMES.get(kind, "")) if piece.name in found.get(one, ())), ""
        )
        if entry and found[entry][piece.name].shape == piece.shape:
            used.add((entry, piece.name))
            moments.tensors[piece.kind, piece.name] = found[entry][piece.name].to(piece.data.dtype)
        elif piece.name in with_state:
            raise _another_optimizer(task, [entry for entry, own in found.items() if piece.name in own])
        else:
            idle[piece.name] = None
            moments.tensors[piece.kind, piece.name] = _zeros(piece)
    if any((entry, name) not in used for entry, own in found.items() for name in own.keys() & trainable):
        raise _another_optimizer(task, [*found])
    holders = {"state": {names.ours(name) or name: own for name, own in state.items()}, "group": settings}
    for piece in scalars:
        place, _, key = piece.name.partition(".")
        values = [number(holders[place].get(name, {}).get(key)) for name in trainable]
        if (usual := next((one for one in values if one is not None), None)) is None:
            raise _another_optimizer(task, [f"no {key}"])
        filled = torch.tensor([usual if one is None else one for one in values], dtype=piece.data.dtype)
        moments.tensors[piece.kind, piece.name] = LazyTensor.of(filled)

    if frozen := [name for name in idle if name not in optimized]:
        raise InputError(f"it did not train {some(frozen)}, and the config would; name them in model.freeze")
    if idle:
        moments.warnings.append(
            f"{some([*idle])} never had a gradient there, so their moments start at zero; if they were "
            "frozen, name them in model.freeze"
        )
    if dropped := sorted(with_state - trainable.keys()):
        moments.warnings.append(f"it trained {some(dropped)}, which the config freezes as they now are")
    return moments


def _by_entry(state: ByParameter, names: Names, scalars: Collection[str]) -> dict[str, dict[str, LazyTensor]]:
    """Each entry such as `exp_avg`, with its tensors by our names."""
    entries: dict[str, dict[str, LazyTensor]] = {}
    for name, own in state.items():
        for entry, value in own.items():
            if entry not in scalars and value is not None:
                if not isinstance(value, LazyTensor):
                    raise InputError(f"its optimizer's {entry} is not a plain tensor, so it cannot be read")
                entries.setdefault(entry, {})[name] = value
    found = {}
    for entry, tensors in entries.items():
        found[entry], unused, doubles = names.place(tensors)
        if strays := [*unused, *(f"a second {name}" for name, _ in doubles)]:
            raise InputError(f"it trained {some(strays)}, which the config's model does not have")
    return found


def _refuse_overwritten(first: Mapping[str, LazyTensor], second: Mapping[str, LazyTensor]) -> None:
    """`FullyShardedDataParallel` on CPUs gathers both moments into one buffer, and saves it twice."""
    both = [name for name, one in first.items() if name in second and one.shape == second[name].shape]
    # The fault is in every parameter or in none, so the smallest matrix will show it.
    name = min(both, key=lambda name: (len(first[name].shape) < 2, first[name].nbytes), default=None)
    if name and (values := first[name].whole()).any() and torch.equal(values, second[name].whole()):
        raise InputError(
            f"exp_avg and exp_avg_sq of {name} are the same numbers, so one was lost as it was saved. "
            "FSDP does that on CPUs, unless it is given FullOptimStateDictConfig(offload_to_cpu=False)"
        )


def _pieces(task: Task, model: nn.Module, trainable: Mapping[str, nn.Parameter]) -> list[Piece]:
    """The optimizer's state, as a rank that holds none of the weights would have it."""
    weights = [Piece("weight", name, tuple(one.shape), 0, torch.empty(0)) for name, one in trainable.items()]
    return OptimizerPlan(task, model).build(weights, Ranks()).pieces()


def _zeros(piece: Piece) -> LazyTensor:
    return LazyTensor(piece.shape, piece.data.dtype, lambda start, stop: piece.data.new_zeros(stop - start))


def _another_optimizer(task: Task, entries: Sequence[str]) -> InputError:
    return InputError(
        f"its optimizer keeps {some(entries)}, which is not the state of {task.config.optimizer.type}; set "
        "optimizer.type to the one that it was trained with"
    )
