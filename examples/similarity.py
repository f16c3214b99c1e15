"""A labelled task of your own: train an encoder so that the cosine of two texts' vectors is their score."""

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModel

from elastic import (
    Document,
    RowEncoder,
    Rows,
    Task,
    Unusable,
    empty_parameters,
    number_in,
    pad_batch,
    text_in,
)

SIDES = ("query", "passage")


class ScoredPairs(RowEncoder):
    fields = ((*SIDES, "score"),)

    def __init__(self, tokenizer, length):
        self.tokenizer, self.length = tokenizer, length

    def encode_row(self, row):
        parts = [self.tokenizer(text_in(row, side))["input_ids"] for side in SIDES]
        if max(map(len, parts)) > self.length:
            return Unusable("longer than data.seq_len")
        return Document.of_parts(parts, fields={"score": np.float32(number_in(row, "score"))})


def pair(document):
    query, passage = document.parts()
    return {"query": query, "passage": passage, "score": document.fields["score"]}


class Similarity(Task):
    def encoder(self):
        return ScoredPairs(self.tokenizer, self.config.data.seq_len)

    def samples(self, store, *, training):
        return Rows(store, pair)

    def describe(self, sample):
        return {side: self.tokenizer.decode(sample[side]) for side in SIDES} | {"score": str(sample["score"])}

    def collate(self, samples):
        texts = [{"input_ids": one[side]} for side in SIDES for one in samples]
        scores = torch.from_numpy(np.stack([one["score"] for one in samples]))
        return pad_batch(texts, self.tokenizer.pad_token_id, self.config) | {"score": scores}

    def build_model(self):
        with empty_parameters():
            return AutoModel.from_config(self.model_config)

    def counts(self, batch):
        return {"pairs": len(batch["score"])}

    def losses(self, model, batch):
        return self.eval_step(model, batch)[0]

    def eval_step(self, model, batch):
        mask = batch["attention_mask"]
        states = model(batch["input_ids"], attention_mask=mask).last_hidden_state.float()
        cosines = functional.cosine_similarity(*(states * mask[..., None]).sum(1).chunk(2))
        loss = functional.mse_loss(cosines, batch["score"], reduction="sum")
        return {"pairs": loss}, torch.stack([cosines, batch["score"]])

    def metrics(self, outputs):
        return {"pearson": torch.cat(outputs, dim=1).corrcoef()[0, 1].item()}
