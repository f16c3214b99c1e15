"""T5's objective: replace random spans with sentinels, and predict what each one hides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from elastic.data.documents import Sample
from elastic.data.packing import Blocks
from elastic.data.store import TokenStore


@dataclass(frozen=True)
class Noise:
    """How much of a block is hidden, and in how many spans."""

    density: float
    mean_span_length: float

    def counts(self, length: int) -> tuple[int, int]:
        """Hidden tokens and spans in a block of two tokens or more. Halves round to even."""
        hidden = min(max(1, round(length * self.density)), length - 1)
        return hidden, min(max(1, round(hidden / self.mean_span_length)), hidden, length - hidden)

    def lengths(self, length: int) -> tuple[int, int]:
        """The lengths of the input and the target."""
        hidden, spans = self.counts(length)
        return length - hidden + spans + 1, hidden + spans + 1

    def block_length(self, input_length: int) -> int:
        """The longest block whose input fits."""
        longest = int(input_length / (1 - self.density)) + 2
        return next(length for length in range(longest, 1, -1) if self.lengths(length)[0] <= input_length)


class CorruptedBlocks:
    """Packed documents, cut into blocks and corrupted afresh in each epoch."""

    def __init__(
        self, store: TokenStore, length: int, noise: Noise, sentinels: np.ndarray, eos: int, keep_tail: bool
    ) -> None:
        # One token cannot be split into a kept part and a hidden part.
        self.blocks = Blocks(store, length, keep_tail and store.token_count % length > 1)
        self.noise = noise
        self.sentinels = sentinels
        self.eos = eos

    def __len__(self) -> int:
        return len(self.blocks)

    def documents(self, index: int) -> Sequence[int]:
        return self.blocks.documents(index)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        tokens = self.blocks.sample(index)["input_ids"]
        hidden, spans = self.noise.counts(len(tokens))
        kept_lengths, hidden_lengths = (
            _partition(len(tokens) - hidden, spans, rng),
            _partition(hidden, spans, rng),
        )
        is_hidden = np.repeat(
            np.tile([False, True], spans), np.stack([kept_lengths, hidden_lengths], 1).ravel()
        )
        sentinels = self.sentinels[:spans]
        inputs = np.insert(tokens[~is_hidden], np.cumsum(kept_lengths), sentinels)
        targets = np.insert(tokens[is_hidden], np.cumsum(hidden_lengths) - hidden_lengths, sentinels)
        return {"input_ids": np.append(inputs, self.eos), "labels": np.append(targets, self.eos)}


def _partition(total: int, parts: int, rng: np.random.Generator) -> np.ndarray:
    """Positive lengths that sum to `total`, every such split being equally likely."""
    cuts = np.sort(rng.choice(total - 1, parts - 1, replace=False)) + 1
    return np.diff(cuts, prepend=0, append=total)
