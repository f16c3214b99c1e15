"""A task of your own, on a plain `nn.Module`: guess a token from its neighbours."""

import numpy as np
from pydantic import PositiveInt
from torch import nn

from elastic.config.section import Section
from elastic.data.packing import Blocks
from elastic.tasks.base import Task


class Gaps(Blocks):
    def sample(self, index, rng):
        tokens = super().sample(index)["input_ids"]
        gap = rng.integers(len(tokens))  # rng is keyed by the seed, the epoch and the sample.
        around = np.pad(tokens, 2)[gap : gap + 5]
        return {"input_ids": np.delete(around, 2), "labels": around[2:3]}


class Cloze(Task):
    class Options(Section):
        dropout: float = 0.1
        width: PositiveInt = 32

    def samples(self, store, *, training):
        return Gaps(store, self.config.data.seq_len)

    def build_model(self):
        vocabulary, width = self.config.model.config["vocab_size"], self.options.width
        embed = [nn.Embedding(vocabulary, width), nn.Flatten(), nn.Dropout(self.options.dropout)]
        return nn.Sequential(*embed, nn.Linear(4 * width, width), nn.GELU(), nn.Linear(width, vocabulary))

    def counts(self, batch):
        return {"gaps": len(batch["labels"])}

    def losses(self, model, batch):
        logits = model(batch["input_ids"]).float()
        return {"gaps": nn.functional.cross_entropy(logits, batch["labels"][:, 0], reduction="sum")}
