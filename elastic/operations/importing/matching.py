"""The tensors of our first checkpoint, each taken from a source's or refused with the reason."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from elastic.errors import InputError
from elastic.models.lazy import LazyTensor, blocks
from elastic.operations.importing.formats.foreign import Foreign, number, some
from elastic.operations.importing.moments import match_moments, refuse_other_optimizers
from elastic.operations.importing.names import Names
from elastic.operations.importing.numbering import name_parameters
from elastic.tasks.base import Task
from elastic.training.setup.model import DTYPES, persistent_buffers, pretrained_values, weight_checksum


@dataclass
class Matched:
    tensors: dict[tuple[str, str], LazyTensor] = field(default_factory=dict)
    """By kind and name, in the types that they are stored in."""
    base: dict[str, str] = field(default_factory=dict)
    """The checksums of the frozen weights that are the pretrained model's, and so are not stored."""
    settings: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """Those of the source's group, for each parameter that trains."""
    updates: int | None = None
    """None if its optimizer keeps no count, as SGD does not."""
    warnings: list[str] = field(default_factory=list)


def match(foreign: Foreign, task: Task, model: nn.Module) -> Matched:
    if not foreign.state:
        raise InputError("its optimizer has no state, so it has made no update or has nothing to carry over")
    refuse_other_optimizers(foreign, task)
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
    moments = match_moments(state, matched.settings, set(idle), names, task, model)
    matched.tensors |= moments.tensors
    matched.warnings += moments.warnings
    _frozen(weights, task, model, matched, by_number)
    said = (number(own.get("step", settings[key].get("step"))) for key, own in foreign.state.items())
    counts = {int(count) for count in said if count}
    matched.updates = max(counts, default=None)
    if len(counts) > 1:
        matched.warnings.append(
            f"its parameters have had different numbers of updates, and here all count as {matched.updates:,}"
        )
    return matched


def _frozen_or_idle(model: nn.Module, count: int) -> list[str]:
    every = dict(model.named_parameters())
    return [name for name, one in every.items() if one.requires_grad or count == len(every)]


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
