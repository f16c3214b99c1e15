"""Finding the weights, the optimizer and the step in nested dicts, whatever a script has called them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from elastic.errors import InputError
from elastic.models.lazy import LazyTensor
from elastic.operations.importing.formats.foreign import Foreign, Group, Key, LossScale, number, some

Path = tuple[Any, ...]

_COUNTER = re.compile(r"(global_|completed_|train_|num_)?(steps?|updates?)|iter(ation|_num)?")
_MODEL = re.compile(
    r"((pytorch_|adapter_)?model|module|net|network|weights)(_fsdp(_0)?|_state(_dict)?)?(\.\w+)?|state_dict"
)
_SCALER = ("scale", "_growth_tracker")
_DEEPEST = 6


class NoOptimizerError(InputError):
    """There may be weights, but nothing to go on from."""


def is_wanted(path: Path) -> bool:
    """Whether a value that is no tensor may matter. A data loader's state, say, is never unpickled."""
    last = str(path[-1])
    of_optimizer = any(str(part).startswith("param_groups") for part in path) or last.endswith(".step")
    return of_optimizer or last in _SCALER or bool(_COUNTER.fullmatch(last))


def from_nested(tree: Any, kind: str, where: str) -> Foreign:
    nodes = dict(_walk(tree, (), set()))
    optimizers = {path: node for path, node in nodes.items() if _is_optimizer(node)}
    if not optimizers:
        raise NoOptimizerError(
            f"{where} holds no optimizer's state, so its training cannot go on. To start a new run from "
            "weights alone, give their Hugging Face folder as model.name"
        )
    weights = _weights({path: node for path, node in nodes.items() if path not in optimizers}, where)
    groups, state = _as_one(optimizers, where)
    counters = {
        key: int(count)
        for node in nodes.values()
        for key, value in node.items()
        if isinstance(key, str) and _COUNTER.fullmatch(key) and (count := number(value)) is not None
    }
    scalers = [node for node in nodes.values() if all(number(node.get(key)) is not None for key in _SCALER)]
    scale, clean_steps = (number(scalers[0][key]) or 0 for key in _SCALER) if scalers else (0, 0)
    return Foreign(
        kind,
        {name: value for name, value in weights.items() if isinstance(value, LazyTensor)},
        groups,
        state,
        # `state_dict()` makes an OrderedDict. A plain dict has been built anew, in who knows what order.
        keeps_order=type(weights) is not dict,
        counters=counters,
        loss_scale=LossScale(scale, int(clean_steps)) if scale else None,
    )


def _as_one(optimizers: Mapping[Path, Any], where: str) -> tuple[list[Group], dict[Key, dict[str, Any]]]:
    """A script may share the parameters out among several, such as Muon and AdamW."""
    groups: list[Group] = []
    state: dict[Key, dict[str, Any]] = {}
    for saved in optimizers.values():
        own_groups, own_state = _read_optimizer(saved)
        first = 1 + max((key for group in groups for key in group.keys if isinstance(key, int)), default=-1)
        keys = {
            key: first + key if isinstance(key, int) else key for group in own_groups for key in group.keys
        }
        groups += [Group([keys[key] for key in group.keys], group.settings) for group in own_groups]
        state |= {keys[key]: own for key, own in own_state.items()}
    listed = [key for group in groups for key in group.keys]
    if len(set(listed)) < len(listed) or len(set(map(type, listed))) > 1:
        raise InputError(
            f"{where} holds optimizers' states ({_shown([*optimizers])}) that do not share the parameters "
            "out among them; keep only those that trained the model"
        )
    return groups, state


def _read_optimizer(saved: Mapping[str, Any]) -> tuple[list[Group], dict[Key, dict[str, Any]]]:
    """An optimizer's `state_dict()`, or one of the forms that FSDP makes of it."""
    if "param_groups" not in saved:
        return _read_flattened(saved)
    groups, state = [], {key: {**own} for key, own in saved.get("state", {}).items() if own}
    for settings in _listed(saved["param_groups"]):
        keys, names = _listed(settings.get("params", [])), _listed(settings.get("param_names", []))
        # `torch.distributed.checkpoint` makes text of every key.
        state |= {key: state.pop(str(key)) for key in keys if str(key) in state}
        if names and not any(isinstance(key, str) for key in keys):
            state |= {name: state.pop(key) for key, name in zip(keys, names, strict=True) if key in state}
            keys = names
        groups.append(Group(keys, settings))
    if strays := state.keys() - {key for group in groups for key in group.keys}:
        raise ValueError(f"its optimizer has state for {some([*strays])}, which no group lists")
    return groups, state


def _read_flattened(saved: Mapping[str, Any]) -> tuple[list[Group], dict[Key, dict[str, Any]]]:
    """Its keys are like `state.NAME.exp_avg` and `param_groups.NAME.lr`."""
    parts: dict[str, dict[Key, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in saved.items():
        part, _, rest = key.partition(".")
        name, _, entry = rest.rpartition(".")
        parts[part].setdefault(name, {})[entry] = value
    return [Group([name], settings) for name, settings in parts["param_groups"].items()], parts["state"]


def _is_optimizer(node: Mapping[Any, Any]) -> bool:
    return "param_groups" in node or any(str(key).startswith("param_groups.") for key in node)


def _listed(items: Any) -> list[Any]:
    return [items[place] for place in sorted(items)] if isinstance(items, dict) else [*items]


def _walk(node: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Every dict, but those inside an optimizer's state."""
    if not isinstance(node, dict | list | tuple) or id(node) in seen or len(path) > _DEEPEST:
        return
    seen.add(id(node))
    if isinstance(node, dict):
        yield path, node
        if _is_optimizer(node):
            return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _walk(child, (*path, key), seen)


def _weights(nodes: Mapping[Path, dict[Any, Any]], where: str) -> dict[str, Any]:
    found = [path for path, node in nodes.items() if any(map(_is_weight, node.items()))]
    if not found:
        raise InputError(
            f"{where} holds an optimizer's state and no model's state dict; give the folder or the file that "
            "has both. A whole pickled model, or one rank's shard of one, cannot be read"
        )
    # Beside the model there may be an average of it, or a few tensors such as a history of losses.
    named = [path for path in found if path and _MODEL.fullmatch(str(path[-1]))]
    chosen = named or [path for path in found if any("." in str(key) for key in nodes[path])] or found
    if len(chosen) > 1:
        raise InputError(
            f"{where} holds several sets of weights ({_shown(chosen)}), and does not say which of them "
            "the optimizer trained; give one checkpoint, or keep only those weights"
        )
    return nodes[chosen[0]]


def _is_weight(item: tuple[Any, Any]) -> bool:
    name, value = item
    is_tensor = isinstance(name, str) and isinstance(value, LazyTensor)
    return is_tensor and value.dtype.is_floating_point and value.numel > 1


def _shown(paths: Sequence[Path]) -> str:
    return some(["/".join(map(str, path)) for path in paths])
