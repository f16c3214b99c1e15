"""What `optimizer.groups` and the optimizer's type come to, for each parameter that trains."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from elastic.config.optimization import GroupConfig, OptimizerConfig
from elastic.errors import ConfigError
from elastic.training.optim.matrices import Matrices, hidden_matrices


@dataclass(frozen=True)
class Setting:
    rate: float = 1.0
    """A multiple of the schedule's rate."""
    decay: float = 0.0
    matrices: Matrices | None = None
    """Given if Muon updates the parameter."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """For a user's class, over `optimizer.options`."""


def settings_of(config: OptimizerConfig, model: nn.Module) -> dict[str, Setting]:
    """By the name that each is stored under. Call it before the model is sharded."""
    group_of = _assign(config.groups, model)
    hidden = hidden_matrices(model) if config.type == "muon" else {}
    settings = {
        name: _setting(config, group_of.get(parameter), name, tuple(parameter.shape), hidden.get(parameter))
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    if config.type == "muon" and not any(one.matrices for one in settings.values()):
        raise ConfigError(
            "optimizer.type is muon, but no hidden layer's matrix trains, so all would be left to AdamW; "
            "use adamw, or give some parameters a group with `muon: true`"
        )
    return settings


def _setting(
    config: OptimizerConfig,
    group: GroupConfig | None,
    name: str,
    shape: tuple[int, ...],
    matrices: Matrices | None,
) -> Setting:
    if group and group.muon is not None:
        if group.muon and len(shape) < 2:
            raise ConfigError(f"optimizer.groups: {name} is no matrix, so its group cannot have `muon: true`")
        matrices = (matrices or Matrices.of(shape)) if group.muon else None
    peak = (matrices and config.muon.lr) or config.lr
    decay = config.weight_decay if len(shape) > 1 or config.decay_vectors else 0.0
    if group:
        peak = peak if group.lr is None else group.lr
        decay = decay if group.weight_decay is None else group.weight_decay
    return Setting(peak / config.lr, decay, matrices, group.options if group else {})


def _assign(groups: list[GroupConfig], model: nn.Module) -> dict[nn.Parameter, GroupConfig]:
    """A parameter goes to the first group that has any of its names: a tied one has several."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    training = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    assigned: dict[nn.Parameter, GroupConfig] = {}
    for number, group in enumerate(groups):
        key, like = f"optimizer.groups.{number}", f"their names are like {[*training][len(training) // 2]}"
        names = []
        for pattern in group.match:
            found = _matches(pattern, training)
            if not found:
                raise ConfigError(f"{key}.match: {pattern} matches no parameter that trains; {like}")
            names += found
        if all(parameters[name] in assigned for name in names):
            raise ConfigError(
                f"{key} has no effect, since earlier groups have all its parameters; put it before them"
            )
        assigned = {parameters[name]: group for name in names} | assigned
    return assigned


def _matches(pattern: str, names: Collection[str]) -> list[str]:
    if pattern in names:  # A script's groups list each parameter, and there may be thousands.
        return [pattern]
    return [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
