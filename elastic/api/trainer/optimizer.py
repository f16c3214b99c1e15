"""The optimizer and scheduler that a trainer would make, as a config and a rate for each step."""

import copy
import inspect
import warnings
from dataclasses import dataclass
from glob import escape
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from elastic.errors import ConfigError

_OUR_SHAPES = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_MAKE_SCHEDULERS = ("create_scheduler", "create_optimizer_and_scheduler")
_SET_APART = ("params", "lr", "weight_decay", "foreach", "fused", "capturable", "differentiable")
_OF_ADAM = {"betas", "eps", "decoupled_weight_decay"}


@dataclass(frozen=True)
class Optimization:
    optimizer: dict[str, Any]
    schedule: dict[str, Any]
    kind: type[torch.optim.Optimizer] | None
    """The class, unless it is one that is built in."""
    rates: np.ndarray | None
    """By step, unless `schedule` gives them."""
    view: "OptimizerView"


class OptimizerView:
    """What callbacks see of the optimizer and the scheduler, whose state is spread over the workers."""

    def __init__(self, groups: list[dict[str, Any]], peaks: list[float]) -> None:
        self.param_groups = [dict(group) for group in groups]
        self._shares = [peak / max(peaks) for peak in peaks]
        self._shown = self._settings()

    def show(self, rate: float) -> None:
        if not self.was_changed():
            for group, share in zip(self.param_groups, self._shares, strict=True):
                group["lr"] = share * rate
            self._shown = self._settings()

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.param_groups]

    def was_changed(self) -> bool:
        return self._settings() != self._shown

    def _settings(self) -> list[dict[str, Any]]:
        return [
            {key: _plain(value) for key, value in group.items() if key not in ("params", "param_names")}
            for group in self.param_groups
        ]


def optimization_of(trainer: Any, steps: int) -> Optimization:
    args, given = trainer.args, (trainer.optimizer, trainer.lr_scheduler)
    try:
        trainer.create_optimizer_and_scheduler(steps)
        optimizer, scheduler = trainer.optimizer, trainer.lr_scheduler
    finally:
        trainer.optimizer, trainer.lr_scheduler = given
    if any(state.get("step", 0) for state in optimizer.state.values()):
        raise ConfigError(
            "the optimizer has already made steps, and its state would be lost; give a new one, or go on "
            "from a checkpoint with resume_from_checkpoint"
        )
    is_stock = all(
        getattr(type(trainer), one) is getattr(transformers.Trainer, one) for one in _MAKE_SCHEDULERS
    )
    shape = _OUR_SHAPES.get(args.lr_scheduler_type.value)
    if shape and is_stock and given[1] is None and not args.lr_scheduler_kwargs:
        warmup = 0 if args.lr_scheduler_type == "constant" else args.get_warmup_steps(steps)
        schedule, rates = {"type": shape, "warmup": warmup}, None
        peaks = [float(group["initial_lr"]) for group in optimizer.param_groups]
    else:
        schedule, (rates, peaks) = {"type": "constant"}, _tabulate(optimizer, scheduler, steps)
    if not max(peaks) > 0:
        raise ConfigError("the learning rate is 0 at every step, so nothing would train")
    section, kind = _section(optimizer, peaks, trainer.model)
    section["clip"] = args.max_grad_norm or 0
    return Optimization(section, schedule, kind, rates, OptimizerView(optimizer.param_groups, peaks))


def _tabulate(optimizer: Any, scheduler: Any, steps: int) -> tuple[np.ndarray, list[float]]:
    """Step a copy of the scheduler through the run. Gives the highest group's rates, and each one's peak."""
    name = type(scheduler).__name__
    if isinstance(scheduler, ReduceLROnPlateau) or "metrics" in inspect.signature(scheduler.step).parameters:
        raise ConfigError(
            f"the scheduler {name} follows the eval metrics, but each step's rate is fixed in advance; use "
            "one that follows the step, such as cosine or warmup_stable_decay"
        )
    shared = {id(one): one for group in optimizer.param_groups for one in group["params"]}
    optimizer, scheduler = copy.deepcopy((optimizer, scheduler), shared)
    groups = optimizer.param_groups
    table, options = np.empty((steps, len(groups))), _options(type(optimizer), groups[0])
    with warnings.catch_warnings(action="ignore"):  # It remarks that the optimizer makes no steps.
        for step in range(steps):
            if step:
                scheduler.step()
            table[step] = [float(group["lr"]) for group in groups]
            if changed := [key for key, value in options.items() if _plain(groups[0][key]) != value]:
                raise ConfigError(
                    f"the scheduler {name} changes the optimizer's {changed[0]}, and only the rate may "
                    "follow a schedule; pass cycle_momentum=False"
                )
    peaks = table.max(axis=0)
    rates = table[:, peaks.argmax()].copy()
    if not np.allclose(table * peaks.max(), np.outer(rates, peaks), rtol=1e-6, atol=0):
        raise ConfigError(
            f"the scheduler {name} gives the optimizer's groups curves of different shapes; they may differ "
            "only in their height"
        )
    return rates, peaks.tolist()


def _section(
    optimizer: torch.optim.Optimizer, peaks: list[float], model: nn.Module
) -> tuple[dict[str, Any], type[torch.optim.Optimizer] | None]:
    kind, groups = type(optimizer), optimizer.param_groups
    options = [_options(kind, group) for group in groups]
    common, decay = options[0], max(group.get("weight_decay", 0.0) for group in groups)
    section: dict[str, Any] = {"lr": max(peaks), "weight_decay": decay}
    is_adam = (
        kind in (torch.optim.AdamW, torch.optim.Adam)
        and all(one == common for one in options)
        and not any(value for key, value in common.items() if key not in _OF_ADAM)
    )
    if is_adam:
        is_decoupled = kind is torch.optim.AdamW or common.get("decoupled_weight_decay")
        section |= {
            "type": "adamw" if is_decoupled else "adam",
            "betas": common["betas"],
            "eps": common["eps"],
        }
    else:
        section |= {"type": f"{kind.__module__}:{kind.__name__}", "options": common}

    left = {one: name for name, one in model.named_parameters() if one.requires_grad}
    everything, listed = set(model.parameters()), []
    for group, peak, own in zip(groups, peaks, options, strict=True):
        if not everything.issuperset(group["params"]):
            raise ConfigError(
                "the optimizer has parameters that are not the model's, and only the model's can train; "
                "register them on the model"
            )
        setting = {"weight_decay": group.get("weight_decay", 0.0)}
        setting |= {"lr": peak} if peak != max(peaks) else {}  # Without one, it follows an amended rate.
        setting |= {"options": own} if own != common else {}
        members = [(left.pop(one), one.dim()) for one in group["params"] if one in left]
        # Only what the section alone would not give, which is mostly nothing.
        odd = [
            name
            for name, dimensions in members
            if setting != {"weight_decay": decay if dimensions > 1 else 0.0}
        ]
        listed += [{"match": list(map(escape, odd)), **setting}] if odd else []
    if left:
        listed.append({"match": list(map(escape, left.values())), "lr": 0.0, "weight_decay": 0.0})
    return section | ({"groups": listed} if listed else {}), None if is_adam else kind


def _options(kind: type, group: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the class that would make this group, beside its rate and its decay."""
    accepted = {name for base in kind.__mro__[:-2] for name in inspect.signature(base).parameters}
    accepted = accepted if _passes_on(kind) else set(inspect.signature(kind).parameters)
    return {key: _plain(value) for key, value in group.items() if key in accepted and key not in _SET_APART}


def _passes_on(kind: type) -> bool:
    return any(one.kind is one.VAR_KEYWORD for one in inspect.signature(kind).parameters.values())


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value
