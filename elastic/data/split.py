"""The default eval split. A document is held out by the hash of its tokens, so the choice does not depend
on the seed or the order of the files, and copies of a document fall on the same side."""

import math
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

from elastic.config.data import DataConfig
from elastic.data.cache import StoreSummary
from elastic.data.columns import CHUNK_ROWS
from elastic.data.store import TokenStore
from elastic.data.writer import StoreWriter
from elastic.errors import DataError

_DOCUMENTS_AT_ONCE = 1 << 16
_ENOUGH_DOCUMENTS = 16
_ENOUGH_TOKENS = 2048


def split_store(store: TokenStore, into: Path, config: DataConfig, name: str) -> dict[str, StoreSummary]:
    """Write the stores `train` and `eval`. Neither is empty, and both keep the documents' order."""
    train, held = (StoreWriter(into / part, store.token_type) for part in ("train", "eval"))
    if len(store) == 1:
        _split_document(store, train, held, config, name)
    else:
        start = 0
        for index in held_out(store, config.eval_fraction, config.eval_max_documents):
            train.copy(store, start, index)
            held.copy(store, index, index + 1)
            start = index + 1
        train.copy(store, start, len(store))
    return {"train": train.close(), "eval": held.close()}


def held_out(store: TokenStore, fraction: float, limit: int) -> list[int]:
    """The documents whose hash is under `fraction`, within bounds for small or repetitive corpora."""
    fewest = max(1, min(_ENOUGH_DOCUMENTS, len(store) // 10, limit))
    most = min(limit, len(store) - 1, max(2 * fewest, math.ceil(2 * fraction * len(store))))
    hashes, indices = _lowest_hashes(store, most + 1)
    count = min(most, max(fewest, int((hashes < np.uint64(fraction * 2**64)).sum())))
    last = hashes[count - 1]
    with_copies, without = (int(np.searchsorted(hashes, last, side)) for side in ("right", "left"))
    # Only a corpus that is mostly copies of a few documents has some on both sides.
    count = with_copies if with_copies <= most else without if without >= fewest else count
    return sorted(indices[:count].tolist())


def _lowest_hashes(store: TokenStore, count: int) -> tuple[np.ndarray, np.ndarray]:
    hashes, indices = np.empty(0, np.uint64), np.empty(0, np.int64)
    first = 0
    while first < len(store):
        offsets = store.columns["token_offsets"].read(first, min(first + _DOCUMENTS_AT_ONCE, len(store)) + 1)
        offsets = offsets[: max(2, int(np.searchsorted(offsets, offsets[0] + 4 * CHUNK_ROWS)))]
        tokens = store.columns["tokens"].read(int(offsets[0]), int(offsets[-1]), np.uint32).data
        spans = pairwise((offsets - offsets[0]).tolist())
        new = np.array([xxhash.xxh3_64_intdigest(tokens[start:stop]) for start, stop in spans], np.uint64)
        hashes = np.concatenate([hashes, new])
        indices = np.concatenate([indices, np.arange(first, first + len(new))])
        lowest = np.argsort(hashes, kind="stable")[:count]
        hashes, indices = hashes[lowest], indices[lowest]
        first += len(new)
    return hashes, indices


def _split_document(
    store: TokenStore, train: StoreWriter, held: StoreWriter, config: DataConfig, name: str
) -> None:
    """A corpus that is one long text, as text8 is, gives up its end."""
    whole = store.document(0)
    length = len(whole.tokens)
    if whole.boundaries is not None or whole.loss_mask is not None or length < 4:
        raise DataError(
            f"{name} has only one usable row, so none can be held out; add rows or give data.eval"
        )
    cut = length - max(2, math.ceil(config.eval_fraction * length), min(_ENOUGH_TOKENS, length // 10))
    file, row = store.columns["source_files"][0], store.columns["source_rows"][0]
    train.add([replace(whole, tokens=whole.tokens[:cut])], file, [row])
    held.add([replace(whole, tokens=whole.tokens[cut:])], file, [row])
