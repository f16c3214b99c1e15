"""coCondenser: Condenser, plus a contrastive loss that pulls two spans of one document together.

Every span of the global batch is a negative for every other. The gradient cache makes that fit in the memory
of one micro-batch: encode all spans with no graph, work out the loss's gradient for each CLS vector, then run
each micro-batch again and send that gradient back through it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from elastic.data.documents import Encoder, Sample, Samples
from elastic.data.store import TokenStore
from elastic.errors import ConfigError
from elastic.tasks.base import Batch, Gather
from elastic.tasks.pretraining.condenser import Condenser
from elastic.tasks.pretraining.masking import Masker
from elastic.tasks.pretraining.sentences import PartsEncoder, part_edges, random_crop

_SIBLING = "sibling_"
_QUERIES_AT_ONCE = 1024


class SpansEncoder(PartsEncoder):
    """Takes `spans` as they are, and cuts raw text into spans at the ends of sentences."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        text_field: str,
        span_length: int,
        parse_special_tokens: bool | None = None,
    ) -> None:
        super().__init__(tokenizer, text_field, "spans", "only one span", parse_special_tokens)
        self.span_length = span_length

    @property
    def settings(self) -> Mapping[str, Any]:
        return {**super().settings, "span_length": self.span_length}

    def group_sentences(self, ends: np.ndarray) -> np.ndarray:
        """Spans of about equal length: as few as fit the text, and at least two."""
        total, inner = int(ends[-1]), ends[:-1]
        count = max(2, -(-total // self.span_length))
        ideal = np.arange(1, count) * total / count
        nearest = np.searchsorted((inner[:-1] + inner[1:]) / 2, ideal)
        return np.append(inner[np.unique(nearest)], total)


class SpanPairs:
    """Two different spans of each document, drawn afresh in each epoch."""

    def __init__(self, store: TokenStore, room: int, masker: Masker) -> None:
        self.store = store
        self.room = room
        self.masker = masker

    def __len__(self) -> int:
        return len(self.store)

    def documents(self, index: int) -> Sequence[int]:
        return [index]

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        document = self.store.document(index)
        edges = part_edges(document)
        span, sibling = (
            self.masker.mask_words(random_crop(document.tokens[edges[n] : edges[n + 1]], self.room, rng), rng)
            for n in rng.choice(len(edges) - 1, 2, replace=False)
        )
        return span | {_SIBLING + name: value for name, value in sibling.items()}


def contrastive_losses(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Each vector's loss, and the gradient of their sum. Rows `2i` and `2i + 1` are siblings."""
    rows = torch.arange(len(vectors), device=vectors.device)
    log_probabilities = (vectors @ vectors.T).fill_diagonal_(-torch.inf).log_softmax(dim=1)
    losses = -log_probabilities[rows, rows ^ 1]
    score_gradient = log_probabilities.exp_()
    score_gradient[rows, rows ^ 1] -= 1
    # Each vector is both a query, in its row of the scores, and a candidate, in its column.
    return losses, score_gradient @ vectors + score_gradient.T @ vectors


class CoCondenser(Condenser):
    expects_saved_head = True

    def build_model(self) -> nn.Module:
        if self.config.train.global_batch < 2:
            raise ConfigError("train.global_batch must be at least 2: the other documents are the negatives")
        return super().build_model()

    def encoder(self) -> Encoder:
        data = self.config.data
        return SpansEncoder(self.tokenizer, data.text_field, self.room, data.parse_special_tokens)

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        return SpanPairs(store, self.room, self.masker)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        return super().collate([span for pair in samples for span in _spans(pair)])

    def describe(self, sample: Sample) -> dict[str, str]:
        span, sibling = map(super().describe, _spans(sample))
        return span | {_SIBLING + name: text for name, text in sibling.items()}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {**super().counts(batch), "contrastive": len(batch["input_ids"])}

    def whole_step(self, gather: Gather) -> Sequence[Batch]:
        vectors = gather(_cls_vectors)
        sizes = [len(part) for part in vectors]
        losses, gradients = contrastive_losses(torch.cat(vectors))
        return [
            {"contrastive_losses": loss, "cls_gradients": gradient, "cls_vectors": own}
            for loss, gradient, own in zip(losses.split(sizes), gradients.split(sizes), vectors, strict=True)
        ]

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        losses, vectors = self.masked_lm_losses(model, batch)
        # The second term is zero, and its gradient is the cached one. The loop scales it like any other loss.
        pull = (vectors.float() * batch["cls_gradients"]).sum()
        return {**losses, "contrastive": batch["contrastive_losses"].sum() + (pull - pull.detach())}

    def eval_step(self, model: nn.Module, batch: Batch) -> tuple[dict[str, Tensor], Any]:
        return self.losses(model, batch), (batch["contrastive_losses"], batch["cls_vectors"])

    def metrics(self, outputs: Sequence[Any]) -> Mapping[str, float]:
        """A span is retrieved if its sibling has the highest score of all the held-out spans."""
        losses, vectors = (torch.cat(column) for column in zip(*outputs, strict=True))
        found = 0
        for rows in torch.arange(len(vectors)).split(_QUERIES_AT_ONCE):
            scores = (vectors[rows] @ vectors.T).scatter_(1, rows[:, None], -torch.inf)
            found += int((scores.argmax(1) == rows ^ 1).sum())
        return {"contrastive_loss": losses.double().mean().item(), "retrieval_accuracy": found / len(vectors)}


def _spans(pair: Sample) -> list[Sample]:
    return [{name: pair[prefix + name] for name in ("input_ids", "labels")} for prefix in ("", _SIBLING)]


def _cls_vectors(model: Any, batch: Batch) -> Tensor:
    """The backbone draws its dropout before the head does, so this pass can leave the head out."""
    encoded = model.base_model(batch["input_ids"], attention_mask=batch["attention_mask"])
    # A copy: a view would keep the states of every position alive, for the whole step.
    return encoded.last_hidden_state[:, 0].to(torch.float32, copy=True)
