"""Masked language modelling, for any model that `AutoModelForMaskedLM` builds."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM

from elastic.config.section import Section
from elastic.data.documents import Encoder, Sample, Samples
from elastic.data.encoders import TextEncoder
from elastic.data.packing import Blocks
from elastic.data.store import TokenStore
from elastic.errors import ConfigError
from elastic.tasks.base import Batch, Task
from elastic.tasks.padding import (
    count_labels,
    pad_batch,
    summed_cross_entropy,
    where_scored,
    with_scored_positions,
)
from elastic.tasks.pretraining.masking import Masker
from elastic.tasks.pretraining.sentences import Shares, random_crop
from elastic.tasks.requirements import empty_model


class MlmOptions(Section):
    mask_probability: float = Field(0.15, gt=0, lt=1)
    """The share of a sample's tokens to predict."""
    whole_words: bool = False
    """Mask all the tokens of a word together."""
    packing: bool = True
    """Join the documents and cut them into full samples. If false, a sample is from one document."""


class Passages(Shares):
    """A document, or a crop of a long one that is drawn afresh in each epoch."""

    def __init__(self, store: TokenStore, length: int) -> None:
        super().__init__(store, length)
        self.length = length

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        _, document, start, stop = self.share(index)
        return {"input_ids": random_crop(document.tokens[start:stop], self.length, rng)}


class MaskedTexts:
    """Each text between the tokenizer's start and end tokens. Special tokens are never masked."""

    def __init__(self, texts: Samples, masker: Masker, whole_words: bool) -> None:
        self.texts, self.masker, self.whole_words = texts, masker, whole_words
        tokenizer = masker.tokenizer
        self._start = _first_of(tokenizer.cls_token_id, tokenizer.bos_token_id)
        self._end = _first_of(tokenizer.sep_token_id, tokenizer.eos_token_id)
        self._special = [token for token in tokenizer.all_special_ids if token != tokenizer.unk_token_id]

    def __len__(self) -> int:
        return len(self.texts)

    def documents(self, index: int) -> Sequence[int]:
        return self.texts.documents(index)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        ids = np.concatenate([self._start, self.texts.sample(index, rng)["input_ids"], self._end])
        candidates = np.flatnonzero(~np.isin(ids, self._special))
        if self.whole_words and len(candidates):
            return self.masker.hide(ids, candidates[self.masker.choose_words(ids[candidates], rng)], rng)
        return self.masker.mask_tokens(ids, candidates, rng)


def _first_of(*ids: int | None) -> np.ndarray:
    return np.array([one for one in ids if one is not None][:1], np.int64)


class MaskedLM(Task):
    Options = MlmOptions

    @cached_property
    def masker(self) -> Masker:
        return Masker(self.tokenizer, self.options.mask_probability, self.config.data.seq_len, needs=["mask"])

    def encoder(self) -> Encoder:
        data = self.config.data
        return TextEncoder(
            self.tokenizer,
            data.text_field,
            append_eos=self.options.packing,
            parse_special_tokens=data.parse_special_tokens,
        )

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        room = self.config.data.seq_len - 2
        texts = Blocks(store, room, keep_tail=not training) if self.options.packing else Passages(store, room)
        return MaskedTexts(texts, self.masker, self.options.whole_words)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        return with_scored_positions(pad_batch(samples, self.tokenizer.pad_token_id, self.config))

    def build_model(self) -> nn.Module:
        seq_len = self.config.data.seq_len
        if seq_len < 3:
            raise ConfigError(f"data.seq_len is {seq_len}, but task mlm needs at least 3")
        model = empty_model(self, AutoModelForMaskedLM, "a masked language model")
        for name, table in model.named_modules():
            # RoBERTa and its heirs count positions on from the padding id.
            skipped = getattr(table, "padding_idx", None) if name.endswith("position_embeddings") else None
            if skipped is not None and seq_len > (positions := len(table.weight) - skipped - 1):
                raise ConfigError(
                    f"data.seq_len is {seq_len}, but the model has {positions} positions; shorten it, "
                    "or raise model.config.max_position_embeddings"
                )
        return model

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"masked_lm": count_labels(batch)}

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        shape, narrowed = batch["input_ids"].shape, []

        def only_masked(_head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
            """Projecting only the masked positions onto the vocabulary saves 85% of the head's work."""
            if len(inputs) != 1 or inputs[0].shape[:-1] != shape:
                return None
            narrowed.append(True)
            return where_scored(inputs[0], batch)[None]

        head = model.get_output_embeddings()
        # Given the labels, an encoder-decoder such as BART would feed them to its decoder.
        with head.register_forward_pre_hook(only_masked) if isinstance(head, nn.Linear) else nullcontext():
            logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        logits = logits[0] if narrowed else where_scored(logits[:, : shape[1]], batch)
        return {"masked_lm": summed_cross_entropy(logits, where_scored(batch["labels"], batch))}
