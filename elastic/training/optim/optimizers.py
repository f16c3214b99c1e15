"""The update rules. They work on named fragments, so what is per tensor stays so at every ZeRO stage.

PyTorch has its operations on lists of tensors only as `_foreach_*` and `_fused_*`. `torch.optim` calls them
too, but only after a loop over the parameters.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from elastic.checkpoint.pieces import Piece
from elastic.config.optimization import OptimizerConfig
from elastic.ranks import Ranks
from elastic.training.optim.buckets import Bucket, bucket_size, plan_buckets
from elastic.training.optim.groups import Setting
from elastic.training.optim.square_sums import square_sums

_MIN_RMS = 1e-3


@dataclass(frozen=True)
class Magnitudes:
    """What an update must know of the whole model."""

    gradient_norm: float
    weight_rms: np.ndarray
    """By tensor. It is empty unless the rule scales its steps by it."""


class Optimizer(ABC):
    """A step calls `measure`, sums that over the ranks, and gives `magnitudes` of the sum to `step`."""

    def __init__(
        self,
        config: OptimizerConfig,
        weights: Sequence[Piece],
        settings: Sequence[Setting],
        ranks: Ranks,
        exact: bool,
    ) -> None:
        self.config, self.weights, self.settings, self._exact = config, weights, settings, exact
        self.updates = 0
        """Updates applied. A skipped step does not count."""
        self.state = [self._new_state(*pair) for pair in zip(weights, settings, strict=True)]
        self._sizes = np.array([max(1, math.prod(weight.shape)) for weight in weights])
        scaled_by_rms = weights if config.type in ("rms_adamw", "adafactor") else []
        self._measured_weights = [weight.data for weight in scaled_by_rms]
        self._squares = square_sums([*weights, *scaled_by_rms], ranks, exact)

    def pieces(self) -> list[Piece]:
        return [piece for state in self.state for piece in state]

    def measure(self, gradients: Sequence[Tensor]) -> Tensor:
        return self._squares.partial([*gradients, *self._measured_weights])

    def magnitudes(self, summed: np.ndarray) -> Magnitudes:
        of_gradients, of_weights = np.split(self._squares.totals(summed), [len(self.weights)])
        rms = np.sqrt(of_weights / self._sizes[: len(of_weights)])
        return Magnitudes(math.sqrt(math.fsum(of_gradients.tolist())), rms)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], scale: float, lr: float, magnitudes: Magnitudes) -> None:
        """Apply `scale * gradients`, which line up with the weights and may be overwritten."""
        self.updates += 1
        self._update(gradients, scale, lr, np.fmax(_MIN_RMS, magnitudes.weight_rms))

    @abstractmethod
    def _new_state(self, weight: Piece, setting: Setting) -> list[Piece]: ...

    @abstractmethod
    def _update(self, gradients: Sequence[Tensor], scale: float, lr: float, rms: np.ndarray) -> None: ...


def buckets_by_setting(
    weights: Sequence[Piece], settings: Sequence[Setting], size: int
) -> Iterator[tuple[Setting, Bucket]]:
    """Of the weights that are updated element by element, which is all but Muon's."""
    for setting in dict.fromkeys(one for one in settings if one.matrices is None):
        lengths = [len(weight.data) * (its == setting) for weight, its in zip(weights, settings, strict=True)]
        yield from ((setting, bucket) for bucket in plan_buckets(lengths, size))


@dataclass(frozen=True)
class _Group:
    """Weights that one call updates, with their state."""

    bucket: Bucket
    setting: Setting
    weights: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]


class Adam(Optimizer):
    """Adam, AdamW, and AdamW with each tensor's step scaled by its RMS."""

    def __init__(
        self,
        config: OptimizerConfig,
        weights: Sequence[Piece],
        settings: Sequence[Setting],
        ranks: Ranks,
        exact: bool,
    ) -> None:
        super().__init__(config, weights, settings, ranks, exact)
        self._device, self._kind = weights[0].data.device, "adamw" if config.type == "muon" else config.type
        self._fused = self._kind == "adamw" and config.bias_correction and not exact
        # The fused kernel makes no temporary tensors, so it can take everything at once.
        size = int(self._sizes.sum()) if self._fused else bucket_size(self._device)
        columns = [[one.data for one in weights], *([one[end].data for one in self.state] for end in (0, -1))]
        self._groups = [
            _Group(bucket, setting, *map(bucket.of, columns))
            for setting, bucket in buckets_by_setting(weights, settings, size)
        ]

    def _new_state(self, weight: Piece, setting: Setting) -> list[Piece]:
        return [
            replace(weight, kind=k, data=torch.zeros_like(weight.data)) for k in ("exp_avg", "exp_avg_sq")
        ]

    def _update(self, gradients: Sequence[Tensor], scale: float, lr: float, rms: np.ndarray) -> None:
        config = self.config
        if self._fused:
            for group in self._groups:
                self._fused_update(group, group.bucket.of(gradients), scale, lr * group.setting.rate)
            return
        first, second = (1 - beta**self.updates if config.bias_correction else 1.0 for beta in config.betas)
        rate = lr * math.sqrt(second) / first
        if config.type == "rms_adamw":
            rates, eps = rate * rms, config.eps
        else:
            rates, eps = np.full(len(self.weights), rate), config.eps * math.sqrt(second)
        for group in self._groups:
            bucket, share = group.bucket, group.setting.rate
            its_rates = (rates.take(bucket.indices) * share).tolist()
            self._plain_update(group, bucket.of(gradients), scale, its_rates, eps, lr * share)

    def _plain_update(
        self, group: _Group, given: list[Tensor], scale: float, rates: list[float], eps: float, lr: float
    ) -> None:
        """One rounding to an operation. Fused ones round differently in a vector's body and in its tail."""
        kind, (beta1, beta2), decay = self._kind, self.config.betas, group.setting.decay
        gradients = torch._foreach_mul(given, scale)
        if decay and kind == "adam":
            torch._foreach_add_(gradients, torch._foreach_mul(group.weights, decay))
        if decay and kind == "adamw":
            torch._foreach_mul_(group.weights, 1 - lr * decay)
        torch._foreach_mul_(group.means, beta1)
        torch._foreach_add_(group.means, torch._foreach_mul(gradients, 1 - beta1))
        torch._foreach_mul_(gradients, gradients)
        torch._foreach_mul_(gradients, 1 - beta2)
        torch._foreach_mul_(group.squares, beta2)
        torch._foreach_add_(group.squares, gradients)
        del gradients
        roots = torch._foreach_sqrt(group.squares)
        torch._foreach_add_(roots, eps)
        steps = torch._foreach_div(group.means, roots)
        torch._foreach_mul_(steps, rates)
        torch._foreach_sub_(group.weights, steps)
        if decay and kind == "rms_adamw":
            torch._foreach_mul_(group.weights, 1 - lr * decay)

    def _fused_update(self, group: _Group, gradients: list[Tensor], scale: float, lr: float) -> None:
        torch._fused_adamw_(
            group.weights,
            gradients,
            group.means,
            group.squares,
            [],
            [torch.full((), float(self.updates), device=self._device)] * len(gradients),
            lr=lr,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            weight_decay=group.setting.decay,
            eps=self.config.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=None if scale == 1 else torch.full((), 1 / scale, device=self._device),
        )


class Adafactor(Optimizer):
    """With an external rate, parameter scaling and no momentum. It needs whole tensors, so ZeRO stage 0.

    Each matrix is factored by its own shape, so this rule does go tensor by tensor. It also waits for the
    device once more, for the size of each update.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        weights: Sequence[Piece],
        settings: Sequence[Setting],
        ranks: Ranks,
        exact: bool,
    ) -> None:
        super().__init__(config, weights, settings, ranks, exact)
        self._update_squares = square_sums(weights, Ranks(), exact)

    def _new_state(self, weight: Piece, setting: Setting) -> list[Piece]:
        return [
            Piece.whole(f"exp_avg_sq_{part}", weight.name, weight.data.new_zeros(size))
            for part, size in factor_shapes(weight.shape).items()
        ]

    def _update(self, gradients: Sequence[Tensor], scale: float, lr: float, rms: np.ndarray) -> None:
        keep = 1 - self.updates**-0.8
        for weight, state, flat in zip(self.weights, self.state, gradients, strict=True):
            gradient = flat.mul_(scale).view(weight.shape)
            squares = gradient.square().add_(1e-30)
            means = [squares.mean(-1), squares.mean(-2)] if len(state) == 2 else [squares]
            averages = [piece.data.view(piece.shape) for piece in state]
            for average, mean in zip(averages, means, strict=True):
                average.mul_(keep).add_(mean * (1 - keep))
            if len(state) == 2:
                rows, columns = averages
                gradient /= (rows / rows.mean(-1, keepdim=True)).sqrt_().unsqueeze(-1)
                gradient /= columns.sqrt().unsqueeze(-2)
            else:
                gradient /= averages[0].sqrt()
        squared = self._update_squares.totals(self._update_squares.partial(gradients).cpu().numpy())
        sizes = zip(rms.tolist(), np.sqrt(squared / self._sizes).tolist(), strict=True)
        by_tensor = zip(self.weights, self.settings, gradients, sizes, strict=True)
        for weight, setting, update, (weight_rms, update_rms) in by_tensor:
            rate = lr * setting.rate * weight_rms
            weight.data.mul_(1 - rate * setting.decay).sub_(update.mul_(rate / max(1.0, update_rms)))


def factor_shapes(shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Of Adafactor's state for a tensor."""
    return {"row": shape[:-1], "column": shape[:-2] + shape[-1:]} if len(shape) > 1 else {"full": shape}
