"""Exact mode's operations on many tensors at once give the bits of the plain loops that they stand for."""

import math
from unittest.mock import patch

import pytest
import torch

from elastic.checkpoint.pieces import Piece
from elastic.config.optimization import OptimizerConfig
from elastic.ranks import Ranks
from elastic.training.engine.exchange import add_rows_on_cpu, add_rows_on_gpu
from elastic.training.optim.groups import Setting
from elastic.training.optim.optimizers import Adam

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 5), (512, 1), (512, 37), (3, 70_000)])
def test_rows_are_added_one_after_another(device, dtype, shape):
    torch.manual_seed(0)
    rows = (torch.randn(shape) * 10 ** (4 * torch.rand(shape))).to(device, dtype)
    start = torch.randn(shape[1], device=device)
    expected = start.clone()
    for row in rows:
        expected += row
    for add_rows in [add_rows_on_gpu] if device == "cuda" else [add_rows_on_cpu, add_rows_on_gpu]:
        total = start.clone()
        add_rows(total, rows)
        assert torch.equal(total, expected)


def plain_update(config, updates, weight, mean, square, gradient, rms, lr):
    (beta1, beta2), decay = config.betas, config.weight_decay * (weight.dim() > 1)
    root = math.sqrt(1 - beta2**updates)
    rate = lr * root / (1 - beta1**updates)
    rate, eps = (rate * rms, config.eps) if config.type == "rms_adamw" else (rate, config.eps * root)
    if config.type == "adam":
        gradient = gradient + weight * decay
    if config.type == "adamw":
        weight *= 1 - lr * decay
    mean.mul_(beta1).add_(gradient * (1 - beta1))
    square.mul_(beta2).add_(gradient * gradient * (1 - beta2))
    weight -= mean / (square.sqrt() + eps) * rate
    if config.type == "rms_adamw":
        weight *= 1 - lr * decay


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize("kind", ["adam", "adamw", "rms_adamw"])
def test_adam_in_buckets_is_adam_tensor_by_tensor(device, kind):
    torch.manual_seed(0)
    config = OptimizerConfig(type=kind, weight_decay=0.1)
    plain = [torch.randn(shape, device=device) for shape in [(3, 5), (7,), (40, 9), (2, 2), (1,), (5, 3)]]
    state = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in plain]
    weights = [Piece.whole("weight", str(number), weight.clone()) for number, weight in enumerate(plain)]
    with patch("elastic.training.optim.optimizers.bucket_size", return_value=50):
        optimizer = Adam(
            config, weights, [Setting(decay=0.1 * (one.dim() > 1)) for one in plain], Ranks(), True
        )
    for updates in (1, 2, 3):
        gradients = [torch.randn_like(weight) for weight in plain]
        flat = [gradient.flatten() for gradient in gradients]
        magnitudes = optimizer.magnitudes(optimizer.measure(flat).cpu().numpy())
        optimizer.step(flat, 0.3, 0.01, magnitudes)
        rms = magnitudes.weight_rms.tolist() or [None] * len(plain)
        for weight, moments, gradient, size in zip(plain, state, gradients, rms, strict=True):
            plain_update(config, updates, weight, *moments, gradient * 0.3, size, 0.01)
    assert all(torch.equal(ours.data, one.flatten()) for ours, one in zip(weights, plain, strict=True))
