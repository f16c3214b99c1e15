"""Optimizers as users write them, and ways to step ours and theirs on the same gradients."""

import types

import torch
from torch import nn

from elastic.checkpoint.pieces import Piece
from elastic.ranks import Ranks
from elastic.training.optim.plan import OptimizerPlan
from tests.support.configs import minimal_config


class Lion(torch.optim.Optimizer):
    """It puts a new tensor in its state at every step, and counts its steps in its group."""

    def __init__(self, params, lr, betas=(0.9, 0.99), weight_decay=0.0):
        assert lr > 0
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            first, second = group["betas"]
            for weight in group["params"]:
                mean = self.state[weight].get("mean", torch.zeros_like(weight))
                weight *= 1 - group["lr"] * group["weight_decay"]
                weight -= (
                    group["lr"] / group["count"] ** 0.5 * (first * mean + (1 - first) * weight.grad).sign()
                )
                self.state[weight]["mean"] = second * mean + (1 - second) * weight.grad


def plan_for(model, optimizer, cls=None, **sections):
    task = types.SimpleNamespace(config=minimal_config(optimizer=optimizer, **sections), optimizer_class=cls)
    return OptimizerPlan(task, model)


def small_model():
    torch.manual_seed(0)
    layers = [nn.Embedding(11, 6), nn.Linear(6, 20), nn.LayerNorm(20), nn.Linear(20, 7), nn.Linear(7, 11)]
    return nn.Sequential(*layers)


def whole_pieces(model):
    return [Piece.whole("weight", name, one) for name, one in model.named_parameters()]


def gradients_of(model, step):
    generator = torch.Generator().manual_seed(step)
    return [torch.randn(one.shape, generator=generator) for one in model.parameters()]


def step_ours(optimizer, model, steps, scale=0.5):
    """The rate falls as 1/step."""
    for step in steps:
        pairs = zip(optimizer.weights, gradients_of(model, step), strict=True)
        mine = [whole.flatten()[piece.start : piece.stop].to(piece.data.device) for piece, whole in pairs]
        magnitudes = optimizer.magnitudes(optimizer.measure(mine).cpu().numpy())
        optimizer.step(mine, scale, optimizer.config.lr / step, magnitudes)


def step_theirs(optimizers, model, steps, scale=0.5):
    groups = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    for step in steps:
        for parameter, gradient in zip(model.parameters(), gradients_of(model, step), strict=True):
            parameter.grad = gradient * scale
        for group, peak in groups:
            group["lr"] = peak / step
        for optimizer in optimizers:
            optimizer.step()


def trained(optimizer, steps=5, **sections):
    model = small_model()
    step_ours(
        plan_for(model, optimizer, **sections).build(whole_pieces(model), Ranks()), model, range(1, steps + 1)
    )
    return model
