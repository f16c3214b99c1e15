"""Trying a user's optimizer on made-up tensors, to learn its state and see that sharding leaves it alone."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from elastic.checkpoint.pieces import Piece
from elastic.errors import ConfigError
from elastic.ranks import Ranks
from elastic.training.optim.groups import Setting
from elastic.training.optim.wrapped import Scalar, StateForm, UserRule, Wrapped

_SHAPES = [(96, 67), (37,)]
"""A matrix large enough for the rules that treat small tensors apart, and a vector."""
_CUTS = [0, 1, 8, 21, 37, 68, 131, 1000, 96 * 67]
_ELEMENTS_PER_INSTANCE = 2500
"""Parts must go to different instances, or a statistic of all the parameters together would pass."""
_RATE = _DECAY = 0.1
"""Large, so that rounding hides neither the update nor the decay."""
_STEPS, _RESTORED_AFTER = 14, 7
"""Enough for the rules that change after a few steps, or act every few."""
_TOLERANCE = 1e-3
"""As a share of how far the weights have moved."""


def vet(rule: UserRule, settings: Sequence[Setting], device: torch.device, exact: bool) -> StateForm:
    """Raises a ConfigError unless fragments of tensors are updated as the whole ones would be."""
    # Rates and decays change no rule's kind, so for each set of options one trial is enough.
    decay = _DECAY * any(one.decay for one in settings)
    tried = dict.fromkeys(Setting(_RATE / rule.config.lr, decay, options=one.options) for one in settings)
    forms = [_Trial(rule, one, device).run(exact) for one in tried]
    if any(_outline(one) != _outline(forms[0]) for one in forms):
        raise ConfigError(
            f"optimizer.groups: their options make {rule.config.type} keep different state for different "
            "parameters, which is not supported; give them all the options that add state"
        )
    return forms[0]


def _outline(form: StateForm) -> object:
    return form.tensors, [(one.place, one.key) for one in form.scalars]


class _Trial:
    def __init__(self, rule: UserRule, setting: Setting, device: torch.device) -> None:
        self._rule, self._setting, self._device = rule, setting, device
        self._name = f"optimizer.type: {rule.config.type}"
        self._start = self._draw(0)

    def run(self, exact: bool) -> StateForm:
        expected, form = self._plain()
        steady = self._in_fragments(form, _CUTS)
        if not self._is_close(steady, expected):
            raise self._not_element_wise(
                "its update of a tensor changes when the tensor is cut into parts, or it draws random numbers"
            )
        if not torch.equal(self._in_fragments(form, _CUTS, restored=True), steady):
            raise ConfigError(
                f"{self._name} could not be resumed: it remembers something outside its `state` and its "
                "`param_groups`, or draws random numbers"
            )
        if exact and not torch.equal(self._in_fragments(form, [0, _CUTS[-1]]), steady):
            raise ConfigError(
                f"{self._name} rounds an element by its place in a tensor, as fused kernels do, so it cannot "
                "be exact at every size; use its plain form, or turn train.exact off"
            )
        return form

    def _plain(self) -> tuple[Tensor, StateForm]:
        """The class as it is used without us."""
        parameters = [nn.Parameter(one.clone()) for one in self._start]
        optimizer = self._rule.instance(parameters, self._setting)
        group, changed = optimizer.param_groups[0], set[str]()
        for lr, gradients in self._steps():
            group["lr"] = lr * self._setting.rate
            before = {key: float(value) for key, value in group.items() if _is_scalar(value)}
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
            changed |= {
                key for key, one in group.items() if _is_scalar(one) and float(one) != before.get(key)
            }
        tensors, scalars = {}, [Scalar("group", key, group[key]) for key in sorted(changed - {"lr"})]
        for key, value in sorted(optimizer.state[parameters[0]].items()):
            if isinstance(value, Tensor) and value.shape == _SHAPES[0]:
                tensors[key] = value.dtype
            elif _is_scalar(value):
                scalars.append(Scalar("state", key, value))
            elif value is not None:
                raise self._not_element_wise(f"its state {key} is neither one number nor one an element")
        return torch.cat([one.detach().flatten() for one in parameters]), StateForm(tensors, scalars)

    def _in_fragments(self, form: StateForm, cuts: Sequence[int], restored: bool = False) -> Tensor:
        def cut(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [part for one in tensors for a, b in pairwise(cuts) if len(part := one.view(-1)[a:b])]

        def build() -> Wrapped:
            settings = [self._setting] * len(pieces)
            return Wrapped(self._rule, form, pieces, settings, Ranks(), False, _ELEMENTS_PER_INSTANCE)

        weights = cut([one.clone() for one in self._start])
        pieces = [Piece.whole("weight", str(number), one) for number, one in enumerate(weights)]
        optimizer = build()
        for lr, gradients in self._steps():
            if restored and optimizer.updates == _RESTORED_AFTER:
                saved, optimizer = optimizer.pieces(), build()
                optimizer.updates = _RESTORED_AFTER
                for piece, stored in zip(optimizer.pieces(), saved, strict=True):
                    piece.data.copy_(stored.data)
            parts = cut(gradients)
            try:
                optimizer.step(parts, 1.0, lr, optimizer.magnitudes(optimizer.measure(parts).cpu().numpy()))
            except ConfigError:
                raise
            except Exception as error:
                raise self._not_element_wise(
                    f"it fails on a flat part of a tensor ({error!r:.200})"
                ) from error
        return torch.cat(weights)

    def _steps(self) -> Iterator[tuple[float, list[Tensor]]]:
        """Gradients from tiny to large, which sets off the rules that clip."""
        for step in range(1, _STEPS + 1):
            yield (
                self._rule.config.lr * (1 - step / 20),
                [one * 30.0 ** (step % 4 - 2) for one in self._draw(step)],
            )

    def _draw(self, seed: int) -> list[Tensor]:
        """Each tensor grows from its start to its end, so that no part has the statistics of the whole."""
        generator = torch.Generator().manual_seed(seed)
        drawn = [torch.randn(shape, generator=generator) + 0.5 for shape in _SHAPES]
        return [(one * torch.logspace(-2, 0, one.numel()).view_as(one)).to(self._device) for one in drawn]

    def _is_close(self, found: Tensor, expected: Tensor) -> bool:
        moved = (expected - torch.cat([one.flatten() for one in self._start])).abs()
        return bool(((found - expected).abs() <= _TOLERANCE * (moved + moved.median())).all())

    def _not_element_wise(self, why: str) -> ConfigError:
        return ConfigError(
            f"{self._name} is not element-wise: {why}. Workers hold parts of tensors, so the run would "
            "change with their number. Use an element-wise class, or the built-in muon, rms_adamw or "
            "adafactor"
        )


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
