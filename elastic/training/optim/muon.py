"""Muon for the matrices of hidden layers, and AdamW for the rest.

The momentum and the update are element-wise, and so stay sharded. Only the orthogonalisation between them
needs each matrix whole.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from elastic.checkpoint.pieces import Piece
from elastic.config.optimization import MuonConfig, OptimizerConfig
from elastic.config.schema import RunConfig
from elastic.ranks import Ranks
from elastic.training.optim.buckets import bucket_size, plan_buckets
from elastic.training.optim.groups import Setting
from elastic.training.optim.matrices import Matrices
from elastic.training.optim.optimizers import Adam
from elastic.training.optim.whole_matrices import ROUND_ELEMENTS, SENT_PER_OWNED, WholeMatrices

_QUINTIC = (3.4445, -4.7750, 2.0315)
"""The coefficients of `torch.optim.Muon`. They leave each singular value near 1, not at it."""
_LEAST_NORM = 1e-7
_ADAMW_RMS = 0.2


class Muon(Adam):
    def __init__(
        self,
        config: OptimizerConfig,
        weights: Sequence[Piece],
        settings: Sequence[Setting],
        ranks: Ranks,
        exact: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(config, weights, settings, ranks, exact)
        forms = {index: one.matrices for index, one in enumerate(settings) if one.matrices}
        self._indices, matrices = [*forms], [weights[index] for index in forms]
        self._matrices = [one.data for one in matrices]
        self._momenta = [self.state[index][0].data for index in forms]
        self._rates = [settings[i].rate * _size_factor(config.muon, form) for i, form in forms.items()]
        self._decays = [settings[index].rate * settings[index].decay for index in forms]
        self._buckets = plan_buckets([*map(len, self._matrices)], bucket_size(self._device))
        self._whole = WholeMatrices(matrices, [*forms.values()], ranks, dtype)

    def _new_state(self, weight: Piece, setting: Setting) -> list[Piece]:
        if setting.matrices is None:
            return super()._new_state(weight, setting)
        return [replace(weight, kind="momentum_buffer", data=torch.zeros_like(weight.data))]

    def _update(self, gradients: Sequence[Tensor], scale: float, lr: float, rms: np.ndarray) -> None:
        super()._update(gradients, scale, lr, rms)
        config, updates = self.config.muon, [gradients[index] for index in self._indices]
        for bucket in self._buckets:
            directions, momenta = bucket.of(updates), bucket.of(self._momenta)
            torch._foreach_mul_(directions, scale)
            self._move(momenta, directions, 1 - config.momentum)
            if config.nesterov:
                self._move(directions, momenta, config.momentum)
            else:
                torch._foreach_copy_(directions, momenta)
        self._whole.apply_(partial(orthogonalised, steps=config.ns_steps), updates)
        for bucket in self._buckets:
            weights, steps = bucket.of(self._matrices), bucket.of(updates)
            torch._foreach_mul_(weights, [1 - lr * decay for decay in bucket.pick(self._decays)])
            torch._foreach_mul_(steps, [lr * rate for rate in bucket.pick(self._rates)])
            torch._foreach_sub_(weights, steps)

    def _move(self, tensors: list[Tensor], towards: list[Tensor], share: float) -> None:
        if self._exact:  # One rounding to an operation, wherever in a fragment an element falls.
            torch._foreach_mul_(tensors, 1 - share)
            torch._foreach_add_(tensors, torch._foreach_mul(towards, share))
        else:
            torch._foreach_lerp_(tensors, towards, share)


def orthogonalised(matrix: Tensor, steps: int) -> Tensor:
    """The matrix with its singular values brought near 1, by Newton-Schulz iteration. It is overwritten."""
    linear, cubic, quintic = _QUINTIC
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix  # The smaller of its two Gram matrices is then the one used.
    wide /= wide.norm().clamp(min=_LEAST_NORM)
    for _ in range(steps):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide


def iteration_dtype(config: RunConfig) -> torch.dtype:
    """bf16 would magnify the last-digit differences between sizes, which an fp32 run keeps small."""
    precision = config.optimizer.muon.precision or config.train.precision
    return torch.float32 if precision == "fp32" else torch.bfloat16


def working_bytes(config: RunConfig, forms: Sequence[Matrices], workers: int, on_gpu: bool) -> int:
    """The most that orthogonalising takes on one worker."""
    sizes = [(one.rows * one.columns, min(one.rows, one.columns) ** 2) for one in forms]
    # The input and two iterates, and two squares.
    iteration = max(3 * size + 2 * square for size, square in sizes)
    limit = max(ROUND_ELEMENTS["cuda" if on_gpu else "cpu"], *(size for size, _ in sizes))
    everything = sum(one.count * one.rows * one.columns for one in forms)
    in_transit = min((1 + SENT_PER_OWNED) * limit, 2 * everything // workers) if workers > 1 else 0
    return iteration_dtype(config).itemsize * (iteration + in_transit)


def _size_factor(config: MuonConfig, form: Matrices) -> float:
    if config.adjust_lr_fn == "match_rms_adamw":
        return _ADAMW_RMS * math.sqrt(max(form.rows, form.columns))
    outputs, inputs = (form.columns, form.rows) if form.transposed else (form.rows, form.columns)
    return math.sqrt(max(1, outputs / inputs))
