"""Tasks that give tests a hold on the loop. Environment variables stand in for edits to a user's code."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

from elastic.config.section import Section
from elastic.data.packing import Blocks
from elastic.errors import DataError
from elastic.tasks.base import Task
from elastic.tasks.causal_lm import CausalLM


class Witness(CausalLM):
    """Logs a hash of each step's samples as a loss term with no gradient."""

    def counts(self, batch):
        return super().counts(batch) | {"samples": len(batch["input_ids"])}

    def losses(self, model, batch):
        ids = batch["input_ids"]
        hashes = (ids * torch.arange(1, ids.shape[1] + 1, device=ids.device)).sum(1) % 1021
        return super().losses(model, batch) | {"samples": hashes.sum() / 1024}


class Ragged(CausalLM):
    """Samples of 2 to 32 tokens, most of them short."""

    def samples(self, store, *, training):
        return _Cut(store, self.config.data.seq_len)


class _Cut(Blocks):
    def sample(self, index, rng=None):
        return {"input_ids": super().sample(index)["input_ids"][: 32 if index % 5 == 0 else 2 + index % 3]}


class Poisoned(CausalLM):
    """The samples in `task.spike` drive the weights far uphill; those in `task.nan` give a NaN gradient."""

    class Options(Section):
        spike: tuple[int, ...] = ()
        nan: tuple[int, ...] = ()

    def samples(self, store, *, training):
        return _Weighted(store, self.config.data.seq_len, self.options if training else self.Options())

    def collate(self, samples):
        weight = np.prod([sample["weight"] for sample in samples])
        return super().collate(samples) | {"weight": torch.tensor(weight, dtype=torch.float32)}

    def losses(self, model, batch):
        batch = dict(batch)
        weight = batch.pop("weight")
        loss = super().losses(model, batch)["tokens"]
        # The value stays as it is and only the gradient is scaled: the loss does not show the fault.
        if loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * weight)
        return {"tokens": loss}


class _Weighted(Blocks):
    def __init__(self, store, length, options):
        super().__init__(store, length)
        self._weights = dict.fromkeys(options.spike, -1e4) | dict.fromkeys(options.nan, np.nan)

    def sample(self, index, rng=None):
        return super().sample(index) | {"weight": np.array(self._weights.get(index, 1.0))}


class Scripted(CausalLM):
    """Its eval loss after `n` updates is `task.scores[n - 1]`: it counts its training passes in a buffer."""

    class Options(Section):
        scores: tuple[float | None, ...]

    def build_model(self):
        model = super().build_model()
        model.register_buffer("passes", torch.zeros((), dtype=torch.int64))
        return model

    def losses(self, model, batch):
        if model.training:
            model.passes.data += 1
            return super().losses(model, batch)
        score = self.options.scores[int(model.passes) - 1]
        total = (np.nan if score is None else score) * self.counts(batch)["tokens"]
        return {"tokens": torch.tensor(total, dtype=torch.float64)}


class NamingAFile(CausalLM):
    """Raises with a file name that is not UTF-8, while the file `task.trouble` says whose error to raise."""

    class Options(Section):
        trouble: str

    def losses(self, model, batch):
        trouble = Path(self.options.trouble)
        if model.training and trouble.exists():
            kind = {"ours": DataError, "other": ValueError}[trouble.read_text()]
            raise kind("cannot read " + os.fsdecode(b"caf\xe9.txt"))
        return super().losses(model, batch)


class Plain(Task):
    """A module that `transformers` knows nothing of, with a parameter that it never uses."""

    def samples(self, store, *, training):
        return Blocks(store, self.config.data.seq_len)

    def build_model(self):
        return _Bigram(len(self.tokenizer), os.environ.get("TEST_MODEL_CODE", ""))

    def counts(self, batch):
        return {"tokens": batch["input_ids"][:, 1:].numel()}

    def losses(self, model, batch):
        ids = batch["input_ids"]
        logits = model(ids[:, :-1]).flatten(0, 1).float()
        return {"tokens": nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="sum")}


class Forked(Plain):
    """Each micro-batch goes through one of two heads, at random, in evaluation too."""

    def build_model(self):
        return nn.ModuleList([_Bigram(len(self.tokenizer), "") for _ in range(2)])

    def losses(self, model, batch):
        return super().losses(model[int(torch.randint(2, ()))], batch)


class DeclaredForked(Forked):
    skips_parameters = True


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss, weight):
        return loss.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Withholding(Plain):
    """One parameter is in the graph, and is given None for its gradient."""

    def losses(self, model, batch):
        losses = super().losses(model, batch)
        return {term: _NoGradient.apply(loss, model.unused) for term, loss in losses.items()}


class _Bigram(nn.Module):
    def __init__(self, vocabulary, edit):
        super().__init__()
        self.embed, self.drop, self.out = (
            nn.Embedding(vocabulary, 9),
            nn.Dropout(0.1),
            nn.Linear(9, vocabulary),
        )
        self.gain = nn.Parameter(torch.full((1,), 0.5))
        self.unused = nn.Parameter(torch.ones(3))
        self.activation = torch.relu if edit == "relu" else torch.tanh
        if edit == "new_layer":
            self.extra = nn.Linear(2, 2)
        if edit == "batch_norm":
            self.norm = nn.BatchNorm1d(9)

    def forward(self, ids):
        return self.out(self.drop(self.activation(self.embed(ids) * self.gain)))
