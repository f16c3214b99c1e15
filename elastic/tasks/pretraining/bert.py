"""BERT: a masked language model with next-sentence prediction."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForPreTraining, PreTrainedConfig

from elastic.config.section import Section
from elastic.data.documents import Encoder, Sample, Samples
from elastic.data.store import TokenStore
from elastic.errors import ConfigError
from elastic.models.saving import save_pretrained
from elastic.models.weights import empty_parameters
from elastic.tasks.base import Batch, Task, piecewise
from elastic.tasks.padding import (
    count_labels,
    pad_batch,
    summed_cross_entropy,
    where_scored,
    with_scored_positions,
)
from elastic.tasks.pretraining.masking import Masker
from elastic.tasks.pretraining.mlm import MaskedLM, MlmOptions
from elastic.tasks.pretraining.sentences import PartsEncoder, Shares, part_edges
from elastic.tasks.requirements import require_model

_SPECIAL_TOKENS = 3


class BertOptions(Section):
    mask_probability: float = Field(0.15, gt=0, lt=1)
    """The share of a sample's tokens to predict."""
    max_predictions_per_seq: PositiveInt | None = None
    """The most tokens to predict in a sample. The default is 80 for each 512 of `data.seq_len`."""
    short_seq_probability: float = Field(0.1, ge=0, le=1)
    """The share of samples built to a random shorter length."""


class SentencePairs(Shares):
    """`[CLS] A [SEP] B [SEP]`. The split, the choice of B and the masks are drawn afresh in each epoch."""

    def __init__(self, store: TokenStore, seq_len: int, masker: Masker, short_probability: float) -> None:
        self.room = seq_len - _SPECIAL_TOKENS
        super().__init__(store, self.room)
        self.masker = masker
        self.short_probability = short_probability

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        a, b, is_random = self.pair(index, rng)
        ids = np.concatenate([[self.masker.cls], a, [self.masker.sep], b, [self.masker.sep]])
        positions = np.arange(len(ids))
        return {
            **self.masker.mask_tokens(ids, np.delete(positions, [0, len(a) + 1, -1]), rng),
            "token_type_ids": (positions > len(a) + 1).astype(np.int64),
            "next_sentence_label": np.array(is_random, np.int64),
        }

    def pair(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, bool]:
        """A, B, and whether B is from elsewhere."""
        number, document, start, stop = self.share(index)
        edges = part_edges(document)
        target = int(rng.integers(2, self.room + 1)) if rng.random() < self.short_probability else self.room
        position = start + rng.integers(max(0, stop - start - self.room) + 1)
        first = int(np.searchsorted(edges, position, side="right")) - 1
        end = _collect(edges, first, target)
        split = int(rng.integers(first + 1, end)) if end - first > 1 else end
        a, b = document.tokens[edges[first] : edges[split]], document.tokens[edges[split] : edges[end]]

        is_random = not len(b) or rng.random() < 0.5
        if is_random:
            b = self._elsewhere(number, split, target - len(a), rng)
        b_length = min(len(b), max(self.room // 2, self.room - len(a)))
        return _trim(a, self.room - b_length, rng), _trim(b, b_length, rng), is_random

    def _elsewhere(self, number: int, true_next: int, length: int, rng: np.random.Generator) -> np.ndarray:
        """Sentences from another document; in a set of one, any that do not continue A."""
        alone = len(self.store) == 1
        document = self.store.document(number if alone else _any_but(number, len(self.store), rng))
        edges = part_edges(document)
        first = _any_but(true_next, len(edges) - 1, rng) if alone else int(rng.integers(len(edges) - 1))
        return document.tokens[edges[first] : edges[_collect(edges, first, length)]]


def _collect(edges: np.ndarray, first: int, length: int) -> int:
    """Where a run of sentences from `first` ends: after `length` tokens, or with the document."""
    return min(len(edges) - 1, max(first + 1, int(np.searchsorted(edges, edges[first] + length))))


def _any_but(excluded: int, count: int, rng: np.random.Generator) -> int:
    choice = int(rng.integers(count - (excluded < count)))
    return choice + (choice >= excluded)


def _trim(tokens: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """Drop each token too many from one end or the other, at random."""
    start = rng.binomial(max(0, len(tokens) - length), 0.5)
    return tokens[start : start + length]


class BertWithoutPairs(MaskedLM):
    """Task `bert` on another family's masked model, which trains as task `mlm` does."""

    Options = BertOptions  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = self.options.model_dump(exclude_defaults=True)
        if own := sorted(given.keys() - MlmOptions.model_fields.keys()):
            raise ConfigError(
                f"task.{own[0]} is only for a model of type bert, not {self.model_config.model_type}; "
                "leave it out, and set task.type: mlm"
            )
        self.options = MlmOptions(**given)

    def vet_model(self) -> list[str]:
        return [
            f"next-sentence prediction is left out, since the model is {self.model_config.model_type} "
            "and not bert; it trains as with task.type: mlm, so set that"
        ]


class Bert(Task):
    Options = BertOptions

    @classmethod
    def for_model(cls, model_config: PreTrainedConfig | None) -> type[Task]:
        is_other = (
            type(model_config) in MODEL_FOR_MASKED_LM_MAPPING
            and getattr(model_config, "model_type", None) != "bert"
        )
        return BertWithoutPairs if is_other and cls is Bert else cls

    @cached_property
    def masker(self) -> Masker:
        limit = self.options.max_predictions_per_seq or math.ceil(self.config.data.seq_len * 80 / 512)
        return Masker(self.tokenizer, self.options.mask_probability, limit)

    def encoder(self) -> Encoder:
        data = self.config.data
        return PartsEncoder(
            self.tokenizer, data.text_field, "sentences", "no sentence pair", data.parse_special_tokens
        )

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        return SentencePairs(store, self.config.data.seq_len, self.masker, self.options.short_seq_probability)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        return with_scored_positions(pad_batch(samples, self.tokenizer.pad_token_id, self.config))

    def describe(self, sample: Sample) -> dict[str, str]:
        return {**super().describe(sample), "next_sentence": "no" if sample["next_sentence_label"] else "yes"}

    def build_model(self) -> nn.Module:
        require_model(self, ["bert"], min_seq_len=_SPECIAL_TOKENS + 2)
        if self.model_config.type_vocab_size < 2:
            raise ConfigError("model.config.type_vocab_size must be at least 2, for sentences A and B")
        with empty_parameters():
            return AutoModelForPreTraining.from_config(self.model_config)

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"masked_lm": count_labels(batch), "next_sentence": len(batch["next_sentence_label"])}

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        encoded = model.bert(
            batch["input_ids"], attention_mask=batch["attention_mask"], token_type_ids=batch["token_type_ids"]
        )
        # Projecting only the masked positions onto the vocabulary saves 85% of the head's work and memory.
        masked = where_scored(encoded.last_hidden_state, batch)
        token_logits, pair_logits = model.cls(masked, encoded.pooler_output)
        return {
            "masked_lm": summed_cross_entropy(token_logits, where_scored(batch["labels"], batch)),
            "next_sentence": summed_cross_entropy(pair_logits, batch["next_sentence_label"]),
        }

    @piecewise
    def export(self, model: Any, folder: Path, variant: str | None = None) -> None:
        if variant == "encoder":
            save_pretrained(model.bert, folder)
        else:
            super().export(model, folder, variant)
