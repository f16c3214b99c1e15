"""The loop against plain PyTorch in one process."""

import math
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.optimization import Adafactor

from elastic.checkpoint.catalog import Catalog
from elastic.checkpoint.layout import LAYOUT, Layout
from elastic.config.load import load_config
from elastic.seeds import derive_seed
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from elastic.training.setup.job import prepare
from elastic.training.setup.model import initial_weights, load_model
from elastic.training.step.feed import EvalSet, Feed
from tests.support.runs import column, run_of, start_steps, tiny_config, trajectory

STEPS = 6


class RmsAdamW(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["k"] = k = state.get("k", 0) + 1
                state["m"] = 0.9 * state.get("m", 0) + 0.1 * weight.grad
                state["v"] = 0.999 * state.get("v", 0) + 0.001 * weight.grad**2
                size = max(1e-3, weight.square().mean().sqrt().item())
                rate = group["lr"] * size * math.sqrt(1 - 0.999**k) / (1 - 0.9**k)
                weight -= rate * state["m"] / (state["v"].sqrt() + 1e-6)
                weight *= 1 - group["lr"] * group["weight_decay"]


class MuonAndAdamW:
    """PyTorch's own, but for iterating in fp32: bf16 would magnify the rounding of a sum's order."""

    def __init__(self, groups):
        matrices, vectors = groups
        embeddings, hidden = matrices["params"][:2], matrices["params"][2:]
        self.muon = torch.optim.Muon([matrices | {"params": hidden}], adjust_lr_fn="match_rms_adamw")
        self.adam = torch.optim.AdamW([matrices | {"params": embeddings}, vectors], eps=1e-6)
        self.param_groups = self.muon.param_groups + self.adam.param_groups

    def step(self):
        with (
            patch.object(torch, "bfloat16", torch.float32),
            patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone),
        ):
            self.muon.step()
        self.adam.step()


OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, eps=1e-6),
    "adam": lambda groups: torch.optim.Adam(groups, eps=1e-6),
    "rms_adamw": RmsAdamW,
    "adafactor": lambda groups: Adafactor(groups, lr=1, relative_step=False, scale_parameter=True),
    "torch.optim:NAdam": lambda groups: torch.optim.NAdam(groups, eps=1e-6),
    "muon": MuonAndAdamW,
}


def padded(samples):
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(s["input_ids"]) for s in samples], True, -100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}, int((labels[:, 1:] >= 0).sum())


def reference(config):
    """Takes from the project only the samples, the initial weights and the dropout seeds."""
    job = prepare(load_config(config))
    task, options = job.task(), job.config.optimizer
    feed = Feed(job.data, task)
    model = AutoModelForCausalLM.from_config(task.model_config)
    for name, value, _ in initial_weights(task):
        model.get_parameter(name).data.copy_(value)
    optimizer = OPTIMIZERS[options.type](
        [
            {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": options.weight_decay},
            {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
        ]
    )
    losses, norms = [], []
    for step in range(1, STEPS + 1):
        samples = [feed.sample(ref) for ref in feed.plan.step(step)]
        batches = [padded(samples[start : start + 2]) for start in range(0, 14, 2)]
        counts = [count for _, count in batches]
        assert max(counts) > 4 * min(counts)
        loss = 0
        for k, (batch, count) in enumerate(batches):
            torch.manual_seed(derive_seed(0, "dropout", step, k))
            loss = loss + model(**batch).loss * count / sum(counts)
        model.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip).item())
        for group in optimizer.param_groups:
            group["lr"] = options.lr * (1 - (step - 1) / STEPS)
        optimizer.step()
        losses.append(loss.item())
    held_out = EvalSet(job.data.eval[0], task)
    batch, _ = padded([held_out.sample(index) for index in range(len(held_out))])
    return losses, norms, model.eval()(**batch).loss.item(), model, task


def config_for(folder, name, stage, kind, exact=False):
    lr = 0.05 if kind in ("rms_adamw", "adafactor") else 3e-3
    eps = {"options": {"eps": 1e-6}} if ":" in kind else {"eps": 1e-6}
    return tiny_config(
        folder,
        name,
        stage,
        task={"type": "tests.support.tasks:Ragged"},
        train={"steps": STEPS, "exact": exact},
        optimizer={"type": kind, "lr": lr, "weight_decay": 0.1} | eps,
        schedule={"type": "linear", "warmup": 0},
    )


@pytest.mark.parametrize(
    ("kind", "stage", "workers", "exact"),
    [
        ("adamw", 2, 3, False),
        ("adamw", 3, 2, True),
        ("adam", 0, 2, False),
        ("rms_adamw", 0, 2, False),
        ("rms_adamw", 1, 2, False),
        ("rms_adamw", 2, 3, False),
        ("rms_adamw", 3, 2, False),
        ("torch.optim:NAdam", 2, 3, False),
        ("muon", 2, 3, False),
        *(pytest.param("muon", stage, 2, False, marks=pytest.mark.long) for stage in (0, 1, 3)),
    ],
)
def test_the_loop_agrees_with_plain_pytorch_on_very_unequal_batches(tmp_path, kind, stage, workers, exact):
    config = config_for(tmp_path, "run", stage, kind, exact)
    losses, norms, eval_loss, expected, task = reference(config)
    train_locally(config, workers)

    assert max(norms) > 1, "clipping must be in play"
    assert column(config, "loss") == pytest.approx(losses, abs=1e-5)
    assert column(config, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert column(config, "eval_loss")[-1] == pytest.approx(eval_loss, abs=1e-5)
    checkpoint = Catalog(run_of(config)).latest()
    torch.testing.assert_close(
        load_model(task, checkpoint).state_dict(), expected.state_dict(), atol=1e-5, rtol=0
    )
    tensors = Layout.model_validate_json(checkpoint.read(LAYOUT)).tensors.values()
    assert any(sum(span.writers for span in tensor.spans) > 1 for tensor in tensors), "none straddles ranks"


def test_adafactor_agrees_with_that_of_transformers_and_resumes_exactly(tmp_path):
    steady, paused = (config_for(tmp_path, name, 0, "adafactor") for name in ("steady", "paused"))
    losses, *_ = reference(steady)
    train_locally(steady, 2)
    train_locally(paused, 2, [Fault("pause", 3)])
    train_locally(paused, 2)
    assert column(steady, "loss") == pytest.approx(losses, abs=1e-5)
    assert start_steps(paused) == [0, 3]
    assert trajectory(paused) == trajectory(steady)


@pytest.mark.parametrize("samples", [1, 7])
def test_eval_loss_is_the_same_at_any_size_even_with_fewer_samples_than_workers(tmp_path, samples):
    scores = []
    for stage, workers in [(0, 1), (3, 3)]:
        config = tiny_config(
            tmp_path,
            f"on-{workers}",
            stage,
            task={"type": "tests.support.tasks:Ragged"},
            eval={"every": 1, "max_samples": samples},
        )
        train_locally(config, workers, [Fault("pause", 1)])
        scores += column(config, "eval_loss")
    assert scores[0] == scores[1] > 5
