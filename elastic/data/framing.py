"""Texts as a model's own tokenizer frames them: with its special tokens, and cut to fit."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from elastic.data.spelling import SPELLED, SpecialSpellings

_ALWAYS_WHOLE = 1 << 16


class Framed(NamedTuple):
    ids: np.ndarray
    segments: np.ndarray | None
    """The `token_type_ids`, for a tokenizer that gives them."""
    is_cut: bool
    warnings: tuple[str, ...]


class FramedText:
    """Tokenises a text or a pair to at most `length` tokens. Text that spells a special token stays text."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, length: int, parse_special_tokens: bool | None = None
    ) -> None:
        self.tokenizer = copy.deepcopy(tokenizer)  # Calling it leaves settings that would be exported.
        self.tokenizer.split_special_tokens = not parse_special_tokens
        self._length = length
        self._unexpected = SpecialSpellings(tokenizer) if parse_special_tokens is None else None

    def __call__(self, text: str, pair: str | None = None, *, is_target: bool = False) -> Framed:
        """Of a pair, the longer text is cut first. A target may be framed in another language's tokens."""
        whole: Sequence[str] = [text] if pair is None else [text, pair]
        # Tokenising takes a hundred times a text's size in memory, so a very long one is cut first.
        reach = max(_ALWAYS_WHOLE, 32 * self._length)
        texts = [one[-reach:] if self.tokenizer.truncation_side == "left" else one[:reach] for one in whole]
        given = dict(
            zip(
                ("text_target", "text_pair_target") if is_target else ("text", "text_pair"),
                texts,
                strict=False,
            )
        )
        found = self.tokenizer(**given, verbose=False)
        if is_long := len(found["input_ids"]) > self._length:
            found = self.tokenizer(**given, truncation=True, max_length=self._length)
        is_spelled = self._unexpected and any(map(self._unexpected.are_in, texts))
        return Framed(
            np.array(found["input_ids"], np.int64),
            np.array(found["token_type_ids"], np.uint8) if "token_type_ids" in found else None,
            is_long or texts != whole,
            (SPELLED,) if is_spelled else (),
        )
