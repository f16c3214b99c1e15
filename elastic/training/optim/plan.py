"""From a task's config and its model to an optimizer, and to what that will need."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from elastic.checkpoint.pieces import Piece
from elastic.errors import ConfigError, ElasticError
from elastic.ranks import Ranks
from elastic.tasks.base import Task
from elastic.tasks.registry import imported
from elastic.training.optim.groups import settings_of
from elastic.training.optim.muon import Muon, iteration_dtype
from elastic.training.optim.optimizers import Adafactor, Adam, Optimizer, factor_shapes
from elastic.training.optim.vetting import vet
from elastic.training.optim.wrapped import StateForm, UserRule, Wrapped

_LIKE_ADAM = StateForm({"exp_avg": torch.float32, "exp_avg_sq": torch.float32}, [])


class _FailedTrialError(ConfigError):
    """The class itself raised, which may be for want of a GPU."""


class OptimizerPlan:
    """Make it before the model is sharded. It needs only shapes, and refuses groups that do not fit them."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self._run, self._config = task.config, task.config.optimizer
        self.settings = settings_of(self._config, model)
        self._shapes = {name: tuple(one.shape) for name, one in model.named_parameters()}
        self._rule = UserRule(self._config, _user_class(task)) if self._config.is_a_class else None

    def build(self, weights: Sequence[Piece], ranks: Ranks) -> Optimizer:
        """Every rank must call this together."""
        settings, exact = [self.settings[one.name] for one in weights], self._run.train.exact
        if self._rule:
            form = self._vet(self._rule, weights[0].data.device)
            return Wrapped(self._rule, form, weights, settings, ranks, exact)
        if self._config.type == "muon":
            return Muon(self._config, weights, settings, ranks, exact, iteration_dtype(self._run))
        kind = Adafactor if self._config.type == "adafactor" else Adam
        return kind(self._config, weights, settings, ranks, exact)

    def check(self) -> StateForm:
        """Try a user's class on this CPU. One that may need a GPU is left for the workers to judge."""
        try:
            return self._vet(self._rule, torch.device("cpu")) if self._rule else _LIKE_ADAM
        except _FailedTrialError:
            if self._run.cluster.device != "gpu":
                raise
            return _LIKE_ADAM

    def state_elements(self) -> int:
        """The size of the whole optimizer's state, counted in fp32 numbers."""
        width, total = sum(dtype.itemsize for dtype in self.check().tensors.values()), 0
        for name, setting in self.settings.items():
            shape = self._shapes[name]
            if self._config.type == "adafactor":
                total += sum(map(math.prod, factor_shapes(shape).values()))
            else:
                total += math.prod(shape) if setting.matrices else math.prod(shape) * width // 4
        return total

    def _vet(self, rule: UserRule, device: torch.device) -> StateForm:
        try:
            return vet(rule, [*self.settings.values()], device, self._run.train.exact)
        except ElasticError:
            raise
        except Exception as error:  # The user's own code runs here.
            raise _FailedTrialError(
                f"optimizer.type: {self._config.type} failed a trial on a matrix and a vector, with "
                f"optimizer.options {self._config.options}: {error!r:.400}"
            ) from error


def _user_class(task: Task) -> type[torch.optim.Optimizer]:
    name = task.config.optimizer.type
    found = task.optimizer_class or imported(name, "optimizer.type")
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise ConfigError(f"optimizer.type: {name} is not a subclass of torch.optim.Optimizer")
    return found
