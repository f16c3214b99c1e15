"""The default encoder: a row's text, or its token ids, as one document."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from elastic.data.documents import Document, Malformed, Row, Unusable
from elastic.data.tokenizers import is_byte_tokenizer


class PlainText:
    """Tokenises users' text: no special token is added, and text that spells one stays text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def __call__(
        self, texts: Sequence[str], before: Sequence[int] = (), after: Sequence[int] = ()
    ) -> list[np.ndarray]:
        """Each text's ids, between the ids `before` and `after`."""
        if not texts:
            return []
        if self._is_bytes:
            encoded: Sequence[Sequence[int]] = [text.encode() for text in texts]
            ids = np.frombuffer(b"".join(encoded), np.uint8)  # type: ignore[arg-type]
        else:
            encoded = self._encode(list(texts))
            ids = np.fromiter(chain.from_iterable(encoded), np.int32)
        ends = np.cumsum([len(one) + len(before) + len(after) for one in encoded])
        starts = np.concatenate([[0], ends[:-1]])
        framed, is_text = np.empty(ends[-1], np.int32), np.ones(ends[-1], bool)
        for origin, frame in ((starts, before), (ends - len(after), after)):
            for offset, token in enumerate(frame):
                framed[origin + offset], is_text[origin + offset] = token, False
        framed[is_text] = ids
        return [framed[start:stop] for start, stop in pairwise([0, *ends.tolist()])]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self.tokenizer.is_fast:
            return [one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)[
            "input_ids"
        ]

    @cached_property
    def _is_bytes(self) -> bool:
        return is_byte_tokenizer(self.tokenizer)

    @cached_property
    def _backend(self) -> Tokenizer:
        # A copy, since these settings would otherwise be saved with the user's tokenizer.
        backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        return backend


def token_ids(value: object, field: str) -> np.ndarray | Malformed:
    """A pre-tokenised value as int64. Whether the ids are in the vocabulary is checked for every encoder."""
    if not isinstance(value, list):
        wanted = "a list of token ids" if isinstance(value, str) else "text or a list of token ids"
        return Malformed(f'field "{field}" is {describe(value)}, not {wanted}')
    if not set(map(type, value)) <= {int}:
        stray = next(item for item in value if type(item) is not int)
        return Malformed(f'field "{field}" is a list with {describe(stray)} in it, not a list of token ids')
    try:
        return np.array(value, np.int64)
    except OverflowError:
        return Malformed(f'field "{field}" holds a number too large to be a token id')


def describe(value: object) -> str:
    """A wrong value, as an error message names it."""
    kinds = {type(None): "null", dict: "an object", list: "a list", bytes: "binary data"}
    return kinds.get(type(value)) or f"the {type(value).__name__} {value!r:.40}"


class TextEncoder:
    """Reads `text_field`, as text or as ids; or else `input_ids`, less what `attention_mask` calls padding.

    With `append_eos` a document ends in end-of-text, and starts with the tokenizer's start token if it is
    one that adds it. Ids that have either already do not get it twice.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, text_field: str, append_eos: bool = True) -> None:
        self.text_field = text_field
        self._tokenise = PlainText(tokenizer)
        self._before: list[int] = []
        self._after: list[int] = []
        if append_eos:
            start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
            end = tokenizer.sep_token_id if end is None else end
            self._before = [start] if tokenizer("a")["input_ids"][:1] == [start] else []
            self._after = [] if end is None else [end]

    @property
    def fields(self) -> Sequence[Sequence[str]]:
        if self.text_field in ("text", "input_ids"):
            return [["text"]] * (self.text_field == "text") + [["input_ids", "attention_mask"], ["input_ids"]]
        return [[self.text_field]]

    @property
    def settings(self) -> Mapping[str, Any]:
        return {"encoder": "text", "before": self._before, "after": self._after}

    def encode(self, rows: Sequence[Row]) -> Sequence[Document | Unusable | Malformed]:
        field = None if self.text_field == "input_ids" else self.text_field
        values = [row.get(field) for row in rows] if field else [None] * len(rows)
        texts = [value for value in values if isinstance(value, str) and value and not value.isspace()]
        frame = len(self._before) + len(self._after)
        documents = [
            Document(tokens) if len(tokens) > frame else Unusable("no text")
            for tokens in self._tokenise(texts, self._before, self._after)
        ]
        if len(texts) == len(rows):
            return documents
        tokenised = iter(documents)
        return [
            next(tokenised) if isinstance(value, str) and value.strip() else self._from_ids(row)
            for row, value in zip(rows, values, strict=True)
        ]

    def _from_ids(self, row: Row) -> Document | Unusable | Malformed:
        field = self.text_field if self.text_field in row else "input_ids"
        value = row[field]
        if value is None or (isinstance(value, str) and not value.strip()):
            return Unusable("no text")
        ids = token_ids(value, field)
        if isinstance(ids, Malformed):
            return ids
        if (mask := row.get("attention_mask")) is not None:
            if not isinstance(mask, list) or len(mask) != len(ids) or any(bit not in (0, 1) for bit in mask):
                return Malformed('field "attention_mask" is not a 0 or a 1 for each token id')
            ids = ids[np.array(mask, bool)]
        if not len(ids):
            return Unusable("no text")
        before = [] if ids[:1].tolist() == self._before else self._before
        after = [] if ids[-1:].tolist() == self._after else self._after
        return Document(np.concatenate([np.array(before, np.int64), ids, np.array(after, np.int64)]))
