"""A user's element-wise `torch.optim` class, run on this rank's fragments.

Its state lives in tensors of ours, which exist before the first step and are saved like Adam's moments. Each
bucket has an instance of its own, which bounds the temporary tensors that the class makes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from elastic.checkpoint.pieces import Piece
from elastic.config.optimization import OptimizerConfig
from elastic.errors import ConfigError
from elastic.ranks import Ranks
from elastic.training.optim.buckets import Bucket, bucket_size
from elastic.training.optim.groups import Setting
from elastic.training.optim.optimizers import Optimizer, buckets_by_setting


class Scalar(NamedTuple):
    """A number that the class keeps for each parameter, such as `step`, or for each group."""

    place: Literal["state", "group"]
    key: str
    like: Any
    """A value of its type."""


@dataclass(frozen=True)
class StateForm:
    """What the class keeps between steps."""

    tensors: dict[str, torch.dtype]
    """Those with an element for each of the parameter's."""
    scalars: list[Scalar]


@dataclass(frozen=True)
class UserRule:
    config: OptimizerConfig
    cls: Callable[..., torch.optim.Optimizer]

    def instance(self, parameters: Iterable[Tensor], setting: Setting) -> torch.optim.Optimizer:
        given = {**self.config.options, **setting.options}
        # JSON has no tuples, and some classes insist on one for `betas`.
        options = {key: tuple(one) if isinstance(one, list) else one for key, one in given.items()}
        group = {"params": [*parameters], "lr": self.config.lr * setting.rate}
        optimizer = self.cls([group], lr=self.config.lr, **options)
        if "weight_decay" in optimizer.defaults:
            optimizer.param_groups[0]["weight_decay"] = setting.decay
        elif setting.decay:
            raise ConfigError(f"optimizer.weight_decay: {self.config.type} has no weight_decay; set it to 0")
        return optimizer


class _Instance:
    """One instance of the class, on flat tensors that all have one setting."""

    def __init__(
        self, rule: UserRule, setting: Setting, weights: Sequence[Tensor], state: Mapping[str, list[Tensor]]
    ) -> None:
        self._name, self._rate, self._weights = rule.config.type, setting.rate, weights
        self._parameters = [nn.Parameter(weight) for weight in weights]
        self._ours = [{key: column[n] for key, column in state.items()} for n in range(len(weights))]
        self._optimizer = rule.instance(self._parameters, setting)

    def scalar(self, scalar: Scalar) -> float:
        return float(self._holders(scalar)[0][scalar.key])

    def restore(self, scalars: Iterable[tuple[Scalar, float]]) -> None:
        for parameter, ours in zip(self._parameters, self._ours, strict=True):
            self._optimizer.state[parameter].update({key: one.detach() for key, one in ours.items()})
        for scalar, value in scalars:
            like = scalar.like
            for holder in self._holders(scalar):
                is_tensor = isinstance(like, Tensor)
                holder[scalar.key] = torch.full_like(like, value) if is_tensor else type(like)(value)

    def step(self, gradients: Sequence[Tensor], lr: float, keys: int) -> None:
        """`keys` is how many entries a parameter's state should then have."""
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        self._optimizer.param_groups[0]["lr"] = lr * self._rate
        self._optimizer.step()
        # The class makes its state in the first step, and may put a new tensor in place of any of ours.
        for parameter, weight, ours in zip(self._parameters, self._weights, self._ours, strict=True):
            parameter.grad, theirs = None, self._optimizer.state[parameter]
            if sum(value is not None for value in theirs.values()) != keys:
                raise ConfigError(
                    f"optimizer.type: {self._name} now keeps {', '.join(theirs)}, which is not what it kept "
                    "in its first steps, and so would not be saved; it must make all its state in the first"
                )
            for key, tensor in ours.items():
                if theirs[key].data_ptr() != tensor.data_ptr():
                    tensor.copy_(theirs[key])
                    theirs[key] = tensor.detach()
            if parameter.data_ptr() != weight.data_ptr():
                parameter.data = weight.copy_(parameter)

    def _holders(self, scalar: Scalar) -> list[dict[str, Any]]:
        if scalar.place == "group":
            return self._optimizer.param_groups
        return [self._optimizer.state[parameter] for parameter in self._parameters]


class Wrapped(Optimizer):
    def __init__(
        self,
        rule: UserRule,
        form: StateForm,
        weights: Sequence[Piece],
        settings: Sequence[Setting],
        ranks: Ranks,
        exact: bool,
        elements_per_instance: int | None = None,
    ) -> None:
        self._rule, self._form = rule, form
        self._bucket_size = elements_per_instance or bucket_size(weights[0].data.device)
        super().__init__(rule.config, weights, settings, ranks, exact)
        self._keys = len(form.tensors) + sum(one.place == "state" for one in form.scalars)
        self._scalars = [torch.zeros(len(weights), dtype=torch.float64) for _ in form.scalars]
        self._members = {
            one: [n for n, its in enumerate(settings) if its == one] for one in dict.fromkeys(settings)
        }
        self._instances: list[tuple[Bucket, _Instance]] = []
        self._stand_ins: dict[Setting, tuple[Tensor, _Instance]] = {}
        self._instances_at = -1
        """The number of updates that the instances' own state stands for."""

    def pieces(self) -> list[Piece]:
        """Each scalar is stored as one tensor, with an element for each parameter."""
        scalars = zip(self._form.scalars, self._scalars, strict=True)
        return [*super().pieces(), *(Piece.whole("scalar", f"{s.place}.{s.key}", v) for s, v in scalars)]

    def _new_state(self, weight: Piece, setting: Setting) -> list[Piece]:
        return [
            replace(weight, kind=f"state.{key}", data=torch.zeros_like(weight.data, dtype=dtype))
            for key, dtype in self._form.tensors.items()
        ]

    def _update(self, gradients: Sequence[Tensor], scale: float, lr: float, rms: np.ndarray) -> None:
        if self._instances_at != self.updates - 1:
            self._make_instances()
        for bucket, instance in self._instances:
            torch._foreach_mul_(bucket.of(gradients), scale)
            instance.step(bucket.of(gradients), lr, self._keys)
        for setting, (weight, instance) in self._stand_ins.items():
            instance.step([torch.ones_like(weight.fill_(1))], lr, self._keys)
            for scalar, values in zip(self._form.scalars, self._scalars, strict=True):
                values[self._members[setting]] = instance.scalar(scalar)
        self._instances_at = self.updates

    def _make_instances(self) -> None:
        """Only now, since a constructor may read the weights."""
        weights, device = [piece.data for piece in self.weights], self.weights[0].data.device
        columns = {key: [one[n].data for one in self.state] for n, key in enumerate(self._form.tensors)}
        self._instances = []
        for setting, bucket in buckets_by_setting(self.weights, self.settings, self._bucket_size):
            state = {key: bucket.of(column) for key, column in columns.items()}
            self._instances.append((bucket, self._instance(setting, bucket.of(weights), state)))
        # A rank may hold nothing of a group, and must know its scalars all the same. They do not depend on
        # the data, so every rank follows them on one element of its own.
        for setting in self._members if self._form.scalars else ():
            weight = torch.ones(1, device=device)
            state = {key: [weight.to(dtype, copy=True)] for key, dtype in self._form.tensors.items()}
            self._stand_ins[setting] = weight, self._instance(setting, [weight], state)

    def _instance(self, setting: Setting, weights: list[Tensor], state: dict[str, list[Tensor]]) -> _Instance:
        instance, first = _Instance(self._rule, setting, weights, state), self._members[setting][0]
        if self.updates > 1:
            stored = (values[first].item() for values in self._scalars)
            instance.restore(zip(self._form.scalars, stored, strict=True))
        return instance
