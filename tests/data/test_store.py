import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic.data import columns
from elastic.data.documents import Document
from elastic.data.packing import Blocks
from elastic.data.store import TokenStore
from elastic.data.writer import StoreWriter


@st.composite
def documents(draw):
    tokens = draw(st.lists(st.integers(0, 200_000), min_size=1, max_size=20))
    boundaries = draw(st.none() | st.lists(st.integers(1, len(tokens)), max_size=3).map(sorted))
    mask = draw(st.none() | st.lists(st.booleans(), min_size=len(tokens), max_size=len(tokens)))
    return Document(*(None if values is None else np.array(values) for values in (tokens, boundaries, mask)))


def plain(document: Document) -> list:
    return [None if part is None else part.tolist() for part in vars(document).values()]


def write(path: Path, written: list[Document], at_once: int = 100) -> tuple[TokenStore, str]:
    writer = StoreWriter(path, "uint32")
    for start in range(0, len(written), at_once):
        batch = written[start : start + at_once]
        writer.add(batch, 0, range(start + 1, start + 1 + len(batch)))
    fingerprint = writer.close().fingerprint
    return TokenStore(path, "uint32", ["file"]), fingerprint


@settings(max_examples=25)
@given(st.lists(documents(), min_size=1, max_size=12), st.integers(1, 9), st.integers(1, 15))
def test_documents_blocks_and_copies_read_back_wherever_the_batches_end(written, batch_rows, length):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "CHUNK_ROWS", batch_rows)
        store, fingerprint = write(Path(scratch, "store"), written, at_once=5)
        assert [plain(store.document(n)) for n in range(len(store))] == list(map(plain, written))
        assert store.lengths().tolist() == [len(one.tokens) for one in written]
        assert store.source(len(written) - 1) == ("file", len(written))

        tokens = np.concatenate([one.tokens for one in written])
        owners = np.repeat(np.arange(len(written)), store.lengths())
        blocks = Blocks(store, length, keep_tail=True)
        assert (
            np.concatenate([blocks.sample(n)["input_ids"] for n in range(len(blocks))]).tolist()
            == tokens.tolist()
        )
        for n in range(len(blocks)):
            assert list(blocks.documents(n)) == sorted(set(owners[n * length : (n + 1) * length]))
        assert len(Blocks(store, length, keep_tail=False)) == len(tokens) // length

        patch.setattr(columns, "CHUNK_ROWS", batch_rows + 3)
        copy = StoreWriter(Path(scratch, "copy"), "uint32")
        copy.copy(store, 0, len(store) // 2)
        copy.copy(store, len(store) // 2, len(store))
        assert copy.close().fingerprint == fingerprint


def test_the_fingerprint_sees_tokens_document_ends_boundaries_and_masks(tmp_path):
    ids = np.array([1, 2, 3])
    corpora = [
        [Document(ids)],
        [Document(ids[::-1])],
        [Document(ids[:1]), Document(ids[1:])],
        [Document(ids[:2]), Document(ids[2:])],
        [Document(ids, boundaries=np.array([2, 3]))],
        [Document(ids, loss_mask=np.array([0, 1, 1]))],
        [Document(ids, loss_mask=np.array([0, 0, 1]))],
    ]
    assert len({write(tmp_path / str(n), corpus)[1] for n, corpus in enumerate(corpora)}) == len(corpora)


def test_plain_pyarrow_reads_the_store(tmp_path):
    write(tmp_path / "store", [Document(np.array([7, 70_000]))])
    assert pa.ipc.open_file(tmp_path / "store/tokens.arrow").read_all().to_pydict() == {"tokens": [7, 70_000]}
