"""Naming the parameters of an optimizer that saved only their numbers.

A group lists its parameters in the model's order, but nothing says which parameters are in which group. So
every way of dealing the parameters out is tried against the moments' shapes. If just one fits, it is the
answer. If several do, it must be the only one of them that a usual rule for weight decay would give.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from elastic.errors import InputError
from elastic.models.lazy import LazyTensor
from elastic.operations.importing.formats.foreign import Foreign, Key, some

Shape = tuple[int, ...]
Naming = dict[Key, str]

_MOST_WAYS = 2000
_REMEDY = (
    "In the script that wrote it, load it and save it again with each group's names, in order, under "
    '"param_names" in the optimizer\'s "param_groups"'
)


class _Parameter(NamedTuple):
    name: str
    shape: Shape
    owner: str
    """The name of its module's class."""


class _Slot(NamedTuple):
    key: Key
    shape: Shape | None
    """None if it has no state, as when it was frozen."""


_NORM = re.compile(r"layernorm|rmsnorm|(^|[._])norm($|\.)")
_EXEMPT_FROM_DECAY: list[Callable[[_Parameter], bool]] = [
    # Trainer's, in its later releases and in its earlier ones.
    lambda one: "bias" in one.name or one.owner == "LayerNorm" or bool(_NORM.search(one.name.lower())),
    lambda one: "bias" in one.name or one.owner.endswith("Norm"),
    lambda one: "bias" in one.name or one.owner == "LayerNorm",
    # Those of the example scripts of `transformers`, and of most others.
    lambda one: "bias" in one.name or "LayerNorm.weight" in one.name,
    lambda one: "bias" in one.name or "layer_norm.weight" in one.name,
    lambda one: len(one.shape) < 2,
]


def name_parameters(foreign: Foreign, model: nn.Module, saved_order: Sequence[str]) -> Naming:
    """Our name for each key that has state. `saved_order` is that of the source's model, if it is known."""
    groups = [[_Slot(key, _shape(foreign.state.get(key))) for key in group.keys] for group in foreign.groups]
    groups = [group for group in groups if group]
    parameters = _candidates(model, sum(map(len, groups)))
    if {one.name for one in parameters} <= set(saved_order):
        places = {name: place for place, name in enumerate(dict.fromkeys(saved_order))}
        parameters.sort(key=lambda one: places[one.name])
    for order in (parameters, sorted(parameters)):  # Some scripts sort each group's names.
        ways = _ways_to_deal(order, groups)
        if ways[1:]:
            usual = _usual_ways(order, groups)
            if len(usual) != 1:
                doubtful = [key for key in ways[0] if ways[0][key] != ways[1].get(key)]
                example = (
                    f": number {doubtful[0]} could be {ways[0][doubtful[0]]} or {ways[1][doubtful[0]]}"
                    if doubtful
                    else ""
                )
                raise InputError(
                    f"its optimizer knows parameters only by number, and its {len(groups)} groups fit the "
                    f"model in more than one way{example}. {_REMEDY}"
                )
            return usual[0]
        if ways:
            return ways[0]
    shapes = [slot.shape for group in groups for slot in group if slot.shape is not None]
    raise InputError(
        f"its optimizer knows parameters only by number, and their shapes, {some(shapes)}, are not those of "
        f"the model's in order, {some([one.shape for one in parameters])}. Check model.freeze. {_REMEDY}"
    )


def _shape(state: Mapping[str, Any] | None) -> Shape | None:
    tensors = {
        key: one for key, one in (state or {}).items() if isinstance(one, LazyTensor) and key != "step"
    }
    if "exp_avg_sq_row" in tensors:  # Adafactor's
        return (*tensors["exp_avg_sq_row"].shape, tensors["exp_avg_sq_col"].shape[-1])
    return max((one.shape for one in tensors.values()), key=len, default=None)


def _candidates(model: nn.Module, count: int) -> list[_Parameter]:
    """An optimizer is given either the parameters that train, or all of them."""
    every = [*model.named_parameters()]
    trainable = [(name, one) for name, one in every if one.requires_grad]
    if count not in (len(every), len(trainable)):
        raise InputError(
            f"its optimizer has {count:,} parameters, known only by number, and the config's model has "
            f"{len(every):,}, of which {len(trainable):,} train. Make model.freeze, model.lora and the tying "
            "of weights what they were there"
        )
    return [
        _Parameter(name, tuple(one.shape), type(model.get_submodule(name.rpartition(".")[0])).__name__)
        for name, one in (every if count == len(every) else trainable)
    ]


def _ways_to_deal(parameters: Sequence[_Parameter], groups: Sequence[Sequence[_Slot]]) -> list[Naming]:
    """None, the only one, or two of the ways to give each parameter in turn to a group's next slot."""
    # A naming is a number, which stands for an earlier naming and one more name. Equal namings share one.
    steps: dict[tuple[int, Key, str], int] = {}
    reached: dict[tuple[int, ...], set[int]] = {(0,) * len(groups): {0}}
    for parameter in parameters:
        before, reached = reached, {}
        for filled, namings in before.items():
            for place, (group, count) in enumerate(zip(groups, filled, strict=True)):
                if count < len(group) and (slot := group[count]).shape in (None, parameter.shape):
                    after = reached.setdefault((*filled[:place], count + 1, *filled[place + 1 :]), set())
                    for naming in namings:
                        if len(after) < 2:
                            step = (naming, slot.key, parameter.name)
                            after.add(
                                naming if slot.shape is None else steps.setdefault(step, len(steps) + 1)
                            )
            if len(reached) > _MOST_WAYS:
                return [{}, {}]
    earlier = [*steps]

    def spelled_out(naming: int) -> Naming:
        names = {}
        while naming:
            naming, key, names[key] = earlier[naming - 1]
        return names

    return [spelled_out(naming) for namings in reached.values() for naming in namings]


def _usual_ways(parameters: Sequence[_Parameter], groups: Sequence[Sequence[_Slot]]) -> list[Naming]:
    ways: list[Naming] = []
    for is_exempt in _EXEMPT_FROM_DECAY if len(groups) == 2 else ():
        halves = [[one for one in parameters if is_exempt(one) == wanted] for wanted in (False, True)]
        for first, second in (halves, halves[::-1]):
            pairs = [*zip([*groups[0], *groups[1]], [*first, *second], strict=True)]
            if len(first) == len(groups[0]) and all(slot.shape in (None, one.shape) for slot, one in pairs):
                way = {slot.key: one.name for slot, one in pairs if slot.shape is not None}
                ways += [] if way in ways else [way]
    return ways
