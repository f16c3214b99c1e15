"""Choosing and hiding the tokens that a masked language model predicts."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from elastic.data.documents import Sample
from elastic.errors import ConfigError
from elastic.models.cross_entropy import IGNORED

# How byte-level and SentencePiece vocabularies spell a space, a newline and a tab.
_SPACES = ("Ġ", "Ċ", "ĉ", "▁", " ", "\n", "\t")


class Masker:
    """Masks a share of a sequence. Of the chosen tokens, 80% become the mask, 10% random and 10% stay."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        probability: float,
        limit: int,
        needs: Sequence[str] = ("mask", "cls", "sep"),
    ) -> None:
        self.tokenizer = tokenizer
        self.probability = probability
        self.limit = limit
        self.cls, self.sep, self.mask = (
            tokenizer.cls_token_id,
            tokenizer.sep_token_id,
            tokenizer.mask_token_id,
        )
        missing = [role for role in needs if getattr(self, role) is None]
        if missing:
            raise ConfigError(
                f"model.tokenizer has no {' or '.join(missing)} token, which a masked language model needs; "
                "use a BERT-style tokenizer or bytes, or name the token in model.token_roles"
            )

    def mask_tokens(self, ids: np.ndarray, candidates: np.ndarray, rng: np.random.Generator) -> Sample:
        """Mask single positions among `candidates`. The share is of the whole length, special tokens too."""
        count = min(self._budget(len(ids)), len(candidates))
        return self.hide(ids, rng.choice(candidates, count, replace=False), rng)

    def mask_words(self, tokens: np.ndarray, rng: np.random.Generator) -> Sample:
        """`[CLS] tokens [SEP]`, with whole words masked."""
        positions = self.choose_words(tokens, rng)
        return self.hide(np.concatenate([[self.cls], tokens, [self.sep]]), positions + 1, rng)

    def choose_words(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The positions of random whole words, up to the share to mask."""
        budget = self._budget(len(tokens))
        starts = np.flatnonzero(self._starts_word.take(tokens[1:], mode="clip")) + 1
        edges = [0, *starts.tolist(), len(tokens)]
        chosen: list[int] = []
        for word in rng.permutation(len(edges) - 1).tolist():
            if len(chosen) + edges[word + 1] - edges[word] <= budget:
                chosen.extend(range(edges[word], edges[word + 1]))
            if len(chosen) == budget:
                break
        # Where every word is over the budget, as in a script with no spaces, there would be nothing to learn.
        return np.array(chosen) if chosen else rng.choice(len(tokens), budget, replace=False)

    def _budget(self, length: int) -> int:
        return min(self.limit, max(1, round(self.probability * length)))

    def hide(self, ids: np.ndarray, positions: np.ndarray, rng: np.random.Generator) -> Sample:
        labels = np.full(len(ids), IGNORED, np.int64)
        labels[positions] = ids[positions]
        fate = rng.random(len(positions))
        hidden = ids.astype(np.int64)
        hidden[positions[fate < 0.8]] = self.mask
        swapped = positions[fate >= 0.9]
        hidden[swapped] = rng.choice(self._ordinary_ids, len(swapped))
        return {"input_ids": hidden, "labels": labels}

    @cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.tokenizer)), self.tokenizer.all_special_ids)

    @cached_property
    def _starts_word(self) -> np.ndarray:
        """By token id. The last entry is there for `take`, which clips ids that only the model has."""
        vocabulary = self.tokenizer.get_vocab()
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        continuation = getattr(backend.model, "continuing_subword_prefix", None) if backend else "##"
        starts = np.ones(max(vocabulary.values()) + 2, bool)
        for text, token in vocabulary.items():
            starts[token] = not text.startswith(continuation) if continuation else text.startswith(_SPACES)
        return starts
