"""Documents made of parts: sentences for BERT, spans for coCondenser."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from elastic.data.documents import Document, Malformed, Row, Unusable
from elastic.data.encoders import PlainText, describe, token_ids
from elastic.data.store import TokenStore

# A break comes before the space, which byte-level tokenizers join to the next word.
_BREAK = re.compile(
    r"""(?:(?<=[.!?])|(?<=[.!?]["')\]\u201d\u2019]))(?=\s+[^\sa-z])"""
    r"|(?<= [.!?])(?= +\S)"
    r"|(?<=[\u3002\uff01\uff1f\u0964\u061f])(?![\u300d\u300f\u201d])"
    r"|(?<=\S)(?=[^\S\n]*\n)"
)
_LOWERCASE_BREAK = re.compile(r"(?<=[.!?])(?=\s+\S)")


def split_sentences(text: str) -> list[str]:
    """Split at line ends and after a sentence's final punctuation, unless a lowercase letter follows it."""
    pieces = _BREAK.split(text)
    if text.islower():
        pieces = [sentence for piece in pieces for sentence in _LOWERCASE_BREAK.split(piece)]
    return [piece for piece in pieces if piece.strip()]


class PartsEncoder:
    """Reads `parts_field`, a list of texts or of token-id lists, or else splits `text_field` into sentences.

    A document with fewer than two parts is unusable, for the reason `too_few`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        text_field: str,
        parts_field: str,
        too_few: str,
        parse_special_tokens: bool | None = None,
    ) -> None:
        self.text_field = text_field
        self.parts_field = parts_field
        self.too_few = too_few
        self._tokenise = PlainText(tokenizer, parse_special_tokens)

    @property
    def fields(self) -> Sequence[Sequence[str]]:
        return [[self.parts_field], [self.text_field]]

    @property
    def settings(self) -> Mapping[str, Any]:
        return {"encoder": self.parts_field, "parses": self._tokenise.parses}

    def encode(self, rows: Sequence[Row]) -> Sequence[Document | Unusable | Malformed]:
        read = [self._read(row) for row in rows]
        texts = [part for parts in read if isinstance(parts, list) for part in parts if isinstance(part, str)]
        tokenised = iter(self._tokenise(texts))
        results: list[Document | Unusable | Malformed] = []
        for row, parts in zip(rows, read, strict=True):
            if isinstance(parts, Malformed):
                results.append(parts)
                continue
            pieces = [next(tokenised) if isinstance(part, str) else part for part in parts]
            pieces = [piece for piece in pieces if len(piece)]
            if len(pieces) < 2:
                results.append(Unusable(self.too_few if pieces else "no text"))
                continue
            ends = np.cumsum([len(piece) for piece in pieces])
            given = self.parts_field in row
            warnings = self._tokenise.warnings(" ".join(part for part in parts if isinstance(part, str)))
            boundaries = ends if given else self.group_sentences(ends)
            results.append(Document(np.concatenate(pieces), boundaries, warnings=warnings))
        return results

    def group_sentences(self, ends: np.ndarray) -> np.ndarray:
        """Where the parts of a raw text end, given where its sentences do."""
        return ends

    def _read(self, row: Row) -> list[str | np.ndarray] | Malformed:
        field = self.parts_field if self.parts_field in row else self.text_field
        value = row[field]
        if value is None:
            return []
        if isinstance(value, str) and field == self.text_field:
            return list(split_sentences(value))
        if not isinstance(value, list):
            expected = "text" if field == self.text_field else "a list of texts or of token-id lists"
            return Malformed(f'field "{field}" is {describe(value)}, not {expected}')
        parts: list[str | np.ndarray] = []
        for part in value:
            if not isinstance(part, str | list):
                return Malformed(
                    f'field "{field}" is a list with {describe(part)} in it; this task needs raw text, or '
                    f'"{self.parts_field}" as a list of texts or of token-id lists'
                )
            read = part if isinstance(part, str) else token_ids(part, field)
            if isinstance(read, Malformed):
                return read
            parts.append(read)
        return parts


def part_edges(document: Document) -> np.ndarray:
    """Part `i` is `tokens[edges[i]:edges[i + 1]]`."""
    assert document.boundaries is not None
    return np.concatenate([[0], document.boundaries])


class Shares:
    """Numbers the equal shares of every document, so that a long one gives as many samples as it can fill."""

    def __init__(self, store: TokenStore, length: int) -> None:
        self.store = store
        self._ends = store.table(f"shares of {length}", partial(_share_ends, store, length))

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def documents(self, index: int) -> Sequence[int]:
        return [int(self._ends.searchsorted(index, side="right"))]

    def share(self, index: int) -> tuple[int, Document, int, int]:
        """The document's number, the document, and where the share starts and stops in it."""
        (number,) = self.documents(index)
        first = int(self._ends[number - 1]) if number else 0
        count = int(self._ends[number]) - first
        document = self.store.document(number)
        size, nth = len(document.tokens), index - first
        return number, document, size * nth // count, size * (nth + 1) // count


def _share_ends(store: TokenStore, length: int) -> Iterator[np.ndarray]:
    before = 0
    for lengths in store.iter_lengths():
        ends = before + np.cumsum(np.maximum(1, lengths // length))
        before = ends[-1]
        yield ends


def random_crop(tokens: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    start = rng.integers(max(0, len(tokens) - length) + 1)
    return tokens[start : start + length]
