"""Micro-batches of samples that differ in length, and losses that leave their padding out."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from elastic.config.schema import RunConfig
from elastic.data.documents import Sample
from elastic.models.cross_entropy import IGNORED
from elastic.tasks.base import Batch

_COMPILED_WIDTHS = 8


def pad_batch(
    samples: Sequence[Sample],
    pad_id: int | None,
    config: RunConfig | None = None,
    *,
    sequences: Sequence[str] = (),
) -> Batch:
    """Pad each field on the right to its longest, and mark the real `input_ids` in `attention_mask`.

    Padding is known by position alone, so `pad_id` may also be a token that is learned. If `config`
    asks for `train.compile`, the tokens' widths are rounded up to a few, since each is compiled anew.
    That goes for the fields that line up with `input_ids`, and for any other `sequences` of tokens.
    """
    filler = {"input_ids": pad_id or 0, "labels": IGNORED}
    marked = [{**one, "attention_mask": np.ones_like(one["input_ids"])} for one in samples]
    by_token = [*sequences] + [
        name for name in marked[0] if all(one[name].shape == one["input_ids"].shape for one in marked)
    ]
    return {
        name: _stack([one[name] for one in marked], filler.get(name, 0), config if name in by_token else None)
        for name in marked[0]
    }


def _stack(values: Sequence[np.ndarray], filler: int, config: RunConfig | None) -> torch.Tensor:
    if values[0].ndim == 0:
        return torch.from_numpy(np.stack(values))
    width = max(map(len, values))
    if config and config.train.compile and width < config.data.seq_len:
        unit = -(-config.data.seq_len // _COMPILED_WIDTHS)
        width = min(-(-width // unit) * unit, config.data.seq_len)
    stacked = np.full((len(values), width, *values[0].shape[1:]), filler, values[0].dtype)
    for row, value in zip(stacked, values, strict=True):
        row[: len(value)] = value
    return torch.from_numpy(stacked)


def with_scored_positions(batch: Batch) -> Batch:
    """Find the labelled positions while the batch is on the host. A GPU would have to be waited for."""
    return batch | {"scored_positions": _scored_positions(batch)}


def where_scored(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """`values[batch["labels"] != IGNORED]`."""
    positions = batch["scored_positions"] if "scored_positions" in batch else _scored_positions(batch)
    return values.flatten(0, 1).index_select(0, positions)


def _scored_positions(batch: Batch) -> torch.Tensor:
    return (batch["labels"].flatten() != IGNORED).nonzero()[:, 0]


def count_labels(batch: Batch) -> int:
    return int((batch["labels"] != IGNORED).sum())


def summed_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """In fp32, over all but padding."""
    return functional.cross_entropy(
        logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORED, reduction="sum"
    )
