"""What `engine/adapter.py` needs DeepSpeed's private names to do, in real ranks."""

import os
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from elastic.checkpoint.pieces import Piece
from elastic.config.load import load_config
from elastic.training.local import train_locally
from elastic.training.local.processes import run_on_ranks
from elastic.training.setup.device import claim_device
from tests.support.runs import tiny_config

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
SHAPES = {"first": (3, 5), "frozen": (7,), "small": (1,), "last": (2, 11)}
CASES = {
    "stage 0": (0, "fp32", {}),
    "stage 0, masters apart": (0, "bf16", {}),
    "stage 1, the bf16 optimizer": (1, "bf16", {}),
    "stage 2, gradients apart": (2, "fp32", {"round_robin_gradients": True}),
    "stage 2, gradients in one buffer": (2, "fp16", {}),
    "stage 2, offloaded": (2, "bf16", OFFLOAD),
    "stage 3": (3, "bf16", {"stage3_param_persistence_threshold": 10}),
    "stage 3, offloaded": (
        3,
        "fp32",
        {**OFFLOAD, "sub_group_size": 8, "leaf_module": {"classes": ["Weights"]}},
    ),
}


def counting_up(shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


class Weights(nn.Module):
    """The gradient of each weight is `factor` times `counting_up`. It notes the weights that it ran with."""

    def __init__(self):
        super().__init__()
        for name, shape in SHAPES.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape), requires_grad=name != "frozen"))

    def forward(self, factor):
        self.seen = {name: p.detach().float().cpu().clone() for name, p in self.named_parameters()}
        return sum((p * counting_up(p.shape).to(p)).sum() for p in self.parameters()) * factor


def under_deepspeed(config):
    claim_device(config.train)  # DeepSpeed chooses its kind of device as it is imported.
    import deepspeed

    from elastic.training.engine.adapter import join_process_group, partition_of
    from elastic.training.engine.settings import deepspeed_settings

    join_process_group()
    model = Weights()
    parameters = dict(model.named_parameters())
    optimizer = torch.optim.SGD([p for p in parameters.values() if p.requires_grad], lr=0)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=deepspeed_settings(config, 38, None)
    )
    return model, engine, partition_of(engine, parameters)


def given(factor):
    """ZeRO-3 reduces a leaf module's gradients when the backward pass reaches its input."""
    return torch.tensor(float(factor), requires_grad=True)


def fill(pieces: list[Piece], factor):
    for piece in pieces:
        piece.fill_from(factor * counting_up(piece.shape))


def assert_ran_with(model, factor):
    for name, shape in SHAPES.items():
        assert torch.equal(model.seen[name], counting_up(shape) * (1 if name == "frozen" else factor)), name


def exercise(config):
    model, engine, partition = under_deepspeed(config)
    from elastic.training.engine.adapter import skipped_its_step

    masters = partition.masters()
    fill(masters, 1)
    fill(partition.frozen(), 1)
    partition.publish()
    if config.zero_stage > 0:  # At stage 0 the sum is never DeepSpeed's.
        for step in (1, 2):
            engine.backward(engine(given(step * (1 + 2 * dist.get_rank()))))
            assert_ran_with(model, step)
            for master, gradient in zip(masters, partition.gradients(), strict=True):
                mean = dist.get_world_size() * step * counting_up(master.shape).flatten()
                assert torch.equal(gradient.cpu(), mean[master.start : master.stop]), master.name
            fill(masters, step + 1)
            engine.step()
            partition.settle()
            assert not skipped_its_step(engine)
    if config.train.precision == "fp16":
        engine.backward(engine(given(torch.inf)))
        engine.step()
        assert skipped_its_step(engine)

    partition.stop_reducing()
    taken = {}
    model.last.register_post_accumulate_grad_hook(lambda p: taken.update(last=p.grad))
    fill(masters, 4)
    partition.publish()
    model(given(1 + dist.get_rank())).backward()
    assert_ran_with(model, 4)
    assert torch.equal(taken["last"].float().cpu(), (1 + dist.get_rank()) * counting_up(SHAPES["last"]))
    assert model.last.grad is not None, "DeepSpeed took the gradient"
    return {piece.name: (piece.start, piece.stop) for piece in [*masters, *partition.frozen()]}


def config_of(folder, stage, precision, options):
    zero = {"zero_optimization": options}
    return load_config(tiny_config(folder, stage=stage, train={"precision": precision}, deepspeed=zero))


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.gpu(can_rehearse=True))])
@pytest.mark.parametrize("case", CASES)
def test_fragments_are_views_gradients_line_up_and_publishing_reaches_the_model(tmp_path, case, ranks):
    held = run_on_ranks(partial(exercise, config_of(tmp_path, *CASES[case])), ranks)
    for name, shape in SHAPES.items():
        elements = [element for span in {one[name] for one in held} for element in range(*span)]
        assert sorted(elements) == list(range(torch.Size(shape).numel()))


def wait_alone(config):
    claim_device(config.train)
    with patch("elastic.training.engine.adapter.COLLECTIVE_TIMEOUT", timedelta(milliseconds=123)):
        _, engine, _ = under_deepspeed(config)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="123"):
            dist.all_reduce(torch.zeros(1), group=engine.data_parallel_group)
    dist.barrier()


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="NCCL ends the process at a timeout")
def test_the_group_that_deepspeed_clones_has_our_timeout(tmp_path):
    run_on_ranks(partial(wait_alone, config_of(tmp_path, 2, "fp32", {})), 2)


def test_training_needs_no_compiler_and_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setenv("CXX", os.devnull)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    assert train_locally(tiny_config(tmp_path, train={"steps": 1}), 2).kind == "finished"
    assert not (tmp_path / "extensions").exists()
