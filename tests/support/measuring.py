"""Tasks whose metrics show what evaluation did."""

import numpy as np
import torch

from elastic.data.packing import Blocks
from elastic.tasks.causal_lm import CausalLM
from elastic.tasks.generation import generate
from tests.support.tasks import Scripted


class Numbered(CausalLM):
    """Its samples carry their numbers, and its micro-batches generate answers of different lengths."""

    def samples(self, store, *, training):
        return _Numbered(store, self.config.data.seq_len)

    def collate(self, samples):
        return super().collate(samples) | {"number": torch.tensor([int(one["number"]) for one in samples])}

    def shorten(self, sample):
        return sample

    def losses(self, model, batch):
        return super().losses(model, {name: field for name, field in batch.items() if name != "number"})

    def eval_step(self, model, batch):
        prompts, length = batch["input_ids"][:, :4], 2 + int(batch["number"][0]) % 5
        written = generate(self, model, input_ids=prompts, max_new_tokens=length, pad_token_id=0)
        return self.losses(model, batch), (batch["number"], written)

    def metrics(self, outputs):
        numbers = torch.cat([numbers for numbers, _ in outputs])
        written = sum(tokens.sum() for _, tokens in outputs)
        return {"samples": len(numbers), "in_order": (numbers.diff() > 0).all(), "written": written}


class _Numbered(Blocks):
    def sample(self, index, rng=None):
        return super().sample(index) | {"number": np.array(index)}


class Marked(Scripted):
    """Its metric `mark` is the scripted score. So is its loss, which would rank the other way."""

    def eval_step(self, model, batch):
        losses = self.losses(model, batch)
        return losses, {"mark": losses["tokens"] / self.counts(batch)["tokens"]}
