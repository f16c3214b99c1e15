"""The tensors of our first checkpoint, each taken from a source's or refused with the reason."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from elastic.checkpoint.pieces import Piece
from elastic.errors import InputError
from elastic.models.lazy import LazyTensor, blocks
from elastic.operations.importing.formats.foreign import Foreign, number, some
from elastic.operations.importing.names import Names
from elastic.operations.importing.numbering import name_parameters
from elastic.ranks import Ranks
from elastic.tasks.base import Task
from elastic.training.optim.plan import OptimizerPlan
from elastic.training.setup.model import DTYPES, persistent_buffers, pretrained_values, weight_checksum

_OTHER_NAMES = {
    "exp_avg": "state1",
    "exp_avg_sq": "state2",
    "exp_avg_sq_column": "exp_avg_sq_col",
    "exp_avg_sq_full": "exp_avg_sq",
}
"""What the 32-bit optimizers of `bitsandbytes`, and the Adafactor of `transformers`, call our moments."""
_DERIVED = ("step", "RMS")


@dataclass
class Matched:
    tensors: dict[tuple[str, str], LazyTensor] = field(default_factory=dict)
    """By kind and name, in the types that they are stored in."""
    base: dict[str, str] = field(default_factory=dict)
    """The checksums of the frozen weights that are the pretrained model's, and so are not stored."""
    settings: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """Those of the source's group, for each parameter that trains."""
    updates: int = 0
    warnings: list[str] = field(default_factory=list)


def match(foreign: Foreign, task: Task, model: nn.Module) -> Matched:
    if task.config.optimizer.is_a_class:
        raise InputError(
            f"optimizer.type is {task.config.optimizer.type}, and only the state of a built-in optimizer can "
            "be imported. Choose one, or give the checkpoint as model.name to start from its weights"
        )
    _refuse_other_optimizers(foreign)
    names, matched = Names(model, foreign.weights), Matched()
    weights = _weights(foreign, names, model, matched)
    settings = {key: group.settings for group in foreign.groups for key in group.keys}
    by_number = any(isinstance(key, int) for key in settings)
    if by_number:
        order = [names.ours(name) or "" for name in foreign.weights] if foreign.keeps_order else []
        naming = name_parameters(foreign, model, order)
    else:
        naming = {key: str(key) for key in settings}
    state = {naming[key]: own for key, own in foreign.state.items() if key in naming}
    matched.settings = {names.ours(name) or name: settings[key] for key, name in naming.items()}
    # By number, a parameter that was frozen cannot be told from one that has had no gradient.
    idle = _frozen_or_idle(model, len(settings)) if by_number else matched.settings.keys()
    _moments(state, set(idle), names, task, model, matched)
    _frozen(weights, task, model, matched, by_number)
    counts = {number(own.get("step", settings[key].get("step"))) for key, own in foreign.state.items()}
    if not counts or None in counts:
        raise InputError("its optimizer has made no update, or does not say how many it has made")
    matched.updates = int(max(filter(None, counts), default=0))
    if len(counts) > 1:
        matched.warnings.append(
            f"its parameters have had different numbers of updates, and here all count as {matched.updates:,}"
        )
    return matched


def _frozen_or_idle(model: nn.Module, count: int) -> list[str]:
    every = dict(model.named_parameters())
    return [name for name, one in every.items() if one.requires_grad or count == len(every)]


def _refuse_other_optimizers(foreign: Foreign) -> None:
    for own in foreign.state.values():
        tensors = [one for entry, one in own.items() if isinstance(one, LazyTensor) and entry != "step"]
        is_packed = any("quant" in entry or entry.startswith(("qmap", "absmax")) for entry in own)
        if is_packed or any(one.dtype.itemsize == 1 for one in tensors):
            raise InputError(
                "its optimizer's state is quantised, as that of an 8-bit optimizer is, and only a state in "
                "16 or 32 bits can be imported. To start a new run from its weights, give it as model.name"
            )
    for option in ("amsgrad", "maximize"):
        if any(group.settings.get(option) is True for group in foreign.groups):
            raise InputError(f"its optimizer has {option} on, and no optimizer here would go on as it did")


def _weights(foreign: Foreign, names: Names, model: nn.Module, matched: Matched) -> dict[str, LazyTensor]:
    """Takes the buffers and the weights that train. Returns all that the source has."""
    weights, unused, doubles = names.place(foreign.weights)
    ours = model.state_dict()
    for name, weight in weights.items():
        if weight.shape != ours[name].shape:
            raise InputError(
                f"{name} is {weight.shape} there, and {tuple(ours[name].shape)} in the config's model; make "
                "the model section describe the model that was trained"
            )
        if ours[name].is_floating_point() and weight.dtype.itemsize == 1:
            raise InputError(f"{name} is quantised there, and weights here never are")
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if missing := [name for name in trainable if name not in weights]:
        others = f", and has {some(unused)}, which that model lacks" if unused else ""
        raise InputError(
            f"it has no weights for {some(missing)} of the config's model{others}; make the task and model "
            "sections describe the model that was trained"
        )
    for name, other in doubles:
        if not _same(weights[name], other):
            raise InputError(
                f"{name} is tied to another weight in the config's model, and there the two differ; set "
                "model.config.tie_word_embeddings=false"
            )
    if unused:
        matched.warnings.append(f"the config's model has no place for {some(unused)}; they are left out")
    matched.tensors |= {("weight", name): weights[name].to(torch.float32) for name in trainable}
    buffers = persistent_buffers(model)
    for name, buffer in buffers.items():
        matched.tensors["buffer", name] = LazyTensor.of(weights.get(name, buffer)).to(buffer.dtype)
    if missing := [name for name in buffers if name not in weights]:
        matched.warnings.append(f"it lacks the buffers {some(missing)}, which start as the model builds them")
    return weights


def _moments(
    state: Mapping[str, Mapping[str, Any]],
    optimized: set[str],
    names: Names,
    task: Task,
    model: nn.Module,
    matched: Matched,
) -> None:
    """`optimized` are the parameters that the source's optimizer had, with state or without."""
    entries: dict[str, dict[str, LazyTensor]] = {}
    for name, own in state.items():
        for entry, value in own.items():
            if entry not in _DERIVED and value is not None:
                if not isinstance(value, LazyTensor):
                    raise InputError(f"its optimizer's {entry} is not a plain tensor, so it cannot be read")
                entries.setdefault(entry, {})[name] = value
    found = {}
    for entry, tensors in entries.items():
        found[entry], unused, doubles = names.place(tensors)
        if strays := [*unused, *(f"a second {name}" for name, _ in doubles)]:
            raise InputError(f"it trained {some(strays)}, which the config's model does not have")

    with_state, used = {name for own in found.values() for name in own}, set()
    idle: dict[str, None] = {}
    for piece in _optimizer_pieces(task, model):
        spellings = (piece.kind, _OTHER_NAMES.get(piece.kind, ""))
        spelling = next((one for one in spellings if piece.name in found.get(one, ())), None)
        if spelling and found[spelling][piece.name].shape == piece.shape:
            used.add((spelling, piece.name))
            matched.tensors[piece.kind, piece.name] = found[spelling][piece.name].to(piece.data.dtype)
        elif piece.name in with_state:
            raise _another_optimizer(task, [entry for entry, own in found.items() if piece.name in own])
        else:
            idle[piece.name] = None
            zeros = partial(
                lambda dtype, start, stop: torch.zeros(stop - start, dtype=dtype), piece.data.dtype
            )
            matched.tensors[piece.kind, piece.name] = LazyTensor(piece.shape, piece.data.dtype, zeros)
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if any((entry, name) not in used for entry, own in found.items() for name in own.keys() & trainable):
        raise _another_optimizer(task, [*found])
    if frozen := [name for name in idle if name not in optimized]:
        raise InputError(f"it did not train {some(frozen)}, and the config would; name them in model.freeze")
    if idle:
        matched.warnings.append(
            f"{some([*idle])} never had a gradient there, so their moments start at zero; if they were "
            "frozen, name them in model.freeze"
        )
    if dropped := sorted(with_state - trainable):
        matched.warnings.append(f"it trained {some(dropped)}, which the config freezes as they now are")


def _optimizer_pieces(task: Task, model: nn.Module) -> list[Piece]:
    """The state that the config's optimizer keeps, as a rank that holds none of the weights would have it."""
    weights = [
        Piece("weight", name, tuple(parameter.shape), 0, torch.empty(0))
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    ]
    return OptimizerPlan(task, model).build(weights, Ranks()).pieces()


def _another_optimizer(task: Task, entries: Sequence[str]) -> InputError:
    return InputError(
        f"its optimizer keeps {some(entries)}, which is not the state of {task.config.optimizer.type}; set "
        "optimizer.type to the one that it was trained with"
    )


def _frozen(
    weights: Mapping[str, LazyTensor], task: Task, model: nn.Module, matched: Matched, by_number: bool
) -> None:
    frozen = {name: one for name, one in model.named_parameters() if not one.requires_grad}
    pretrained, moved = pretrained_values(task, model) if frozen else {}, []
    for name, parameter in frozen.items():
        saved, original = weights.get(name), pretrained.get(name)
        if original and (saved is None or _same(saved, original)):
            matched.base[name] = weight_checksum(original)
            continue
        if saved is None and parameter.is_meta:
            raise InputError(
                f"it lacks the frozen weight {name}; give the model that it began from as model.name"
            )
        matched.tensors["weight", name] = LazyTensor.of(saved or parameter).to(
            DTYPES[task.config.train.precision]
        )
        if saved and original and not _same(saved, original.to(saved.dtype)):
            moved.append(name)
    # Freezing another layer of the same shapes leaves the numbers fitting, but not the weights.
    if moved and by_number:
        for name in matched.settings.keys() - frozen.keys() & pretrained.keys():
            if _same(weights[name], pretrained[name].to(weights[name].dtype)):
                raise InputError(
                    f"the config freezes {some(moved)}, which it trained, and trains {name}, which is still "
                    "the pretrained model's; make model.freeze what it was there"
                )
    if moved:
        matched.warnings.append(
            f"its frozen {some(moved)} are not those of {task.config.model.name}; its own are used"
        )


def _same(one: LazyTensor, other: LazyTensor) -> bool:
    return one.shape == other.shape and all(
        torch.equal(one.read(*block).float(), other.read(*block).float()) for block in blocks(0, one.numel)
    )
