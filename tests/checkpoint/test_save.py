"""What a save to a bucket waits for, and what it does not."""

import os
import select
import tempfile
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from elastic.checkpoint import save as save_module
from elastic.checkpoint.load import load
from elastic.checkpoint.node_copy import NodeCopy
from elastic.checkpoint.shard import shard_file
from elastic.errors import LeaseLostError, StorageError
from elastic.runs.storage import Folder
from tests.support.saves import PROBE, SavingRun, one_rank, random_state
from tests.support.staging import eventually

STATE = random_state(4 << 20)
PATIENCE = 60


@pytest.fixture(autouse=True)
def rank(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with one_rank():
        yield


def reads_of_shards(proxy):
    return [one for one in proxy.requests if one.method in ("GET", "HEAD") and ".safetensors" in one.path]


def assert_loads(checkpoint, copy=None):
    pieces = [replace(piece, data=torch.zeros_like(piece.data)) for piece in STATE]
    load(checkpoint, pieces, copy=copy)
    assert all(torch.equal(read.data, saved.data) for read, saved in zip(pieces, STATE, strict=True))


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_what_the_stores_checksum_confirms_is_not_read_back(kind, request):
    server = request.getfixturevalue(kind)
    saving = SavingRun(server.location, STATE, {"tokenizer.json": b"{}"})
    name = saving.save(1)
    assert not [
        one for one in server.proxy.requests if one.method == "GET" and name in one.path.split("?")[0]
    ]
    assert_loads(saving.checkpoint(name))


def test_a_save_that_a_newer_attempt_overtakes_is_not_committed(tmp_path):
    saving = SavingRun(tmp_path / "run", STATE)
    kept = saving.save(1)

    def overtake():
        saving.run.begin_attempt(1, 1, "hang")
        return PROBE

    with pytest.raises(LeaseLostError):
        saving.save(2, probe=overtake)
    assert [one.name for one in saving.catalog.kept()] == [kept]


def test_with_no_checksum_from_the_store_a_shard_that_reads_back_wrong_is_not_committed(s3, monkeypatch):
    monkeypatch.setattr(save_module, "_RETRY_WAITS", ())
    s3.proxy.edit_reply = lambda header, value: '"opaque"' if header == "etag" else value
    saving = SavingRun(s3.location, STATE)
    saving.save(1)
    assert reads_of_shards(s3.proxy)

    # The server says yes to the write, and keeps what it had.
    (saving.catalog.folder / "step-00000002-a0001").write(shard_file(0), bytes(5 << 20))
    s3.proxy.rule = lambda one: 200 if one.method == "PUT" and ".safetensors" in one.path else None
    with pytest.raises(StorageError, match="did not keep what was written"):
        saving.save(2)
    assert saving.catalog.latest().step == 1


def test_a_load_has_many_reads_under_way_and_asks_for_no_size(s3):
    saving = SavingRun(s3.location, STATE)
    checkpoint, together = saving.checkpoint(saving.save(1)), threading.Barrier(5, timeout=PATIENCE)
    s3.proxy.admit = lambda one: ".safetensors" in one.path and together.wait()
    assert_loads(checkpoint)
    assert [one.method for one in reads_of_shards(s3.proxy)] == ["GET"] * 5


def test_the_shard_is_sent_while_the_probe_runs_and_the_manifest_has_its_result(s3):
    saving, sent = SavingRun(s3.location, STATE), threading.Event()
    s3.proxy.admit = lambda one: ".safetensors" in one.path and sent.set()

    def probe():
        assert sent.wait(PATIENCE)
        return PROBE

    assert saving.checkpoint(saving.save(1, probe)).manifest.probe == PROBE


def test_a_probe_that_fails_commits_nothing(tmp_path):
    saving = SavingRun(tmp_path / "run", STATE)
    with pytest.raises(ZeroDivisionError):
        saving.save(1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        saving.saver.finish()
    assert saving.catalog.latest() is None


def test_no_save_waits_for_the_nodes_disk(s3):
    saving = SavingRun(s3.location, STATE)
    stuck = NodeCopy(saving.run).folder("step-00000001-a0001").local_path / shard_file(0)
    stuck.parent.mkdir(parents=True)
    os.mkfifo(stuck)
    reader = os.open(stuck, os.O_RDONLY | os.O_NONBLOCK)  # It reads nothing, so a writer soon blocks.
    try:
        saving.save(1)
        eventually(lambda: select.select([reader], [], [], 0)[0])
        assert_loads(saving.checkpoint(saving.save(2)))
    finally:
        os.close(reader)


def test_a_node_keeps_only_its_newest_copy_and_one_cut_short_serves_as_far_as_it_goes(s3):
    saving = SavingRun(s3.location, STATE)
    saving.save(1)
    checkpoint = saving.checkpoint(saving.save(2))
    copy = NodeCopy(saving.run).folder(checkpoint.name)
    eventually(lambda: [entry.name for entry in copy.parent.list()] == [checkpoint.name])
    eventually(lambda: [entry.size for entry in copy.list()] == [checkpoint.manifest.size])
    os.truncate(copy.local_path / shard_file(0), (3 << 20) + 5)
    assert_loads(checkpoint, copy)
    assert len(reads_of_shards(s3.proxy)) == 2, "of five chunks"


def test_a_run_that_begins_in_a_bucket_with_soft_delete_is_warned(gcs):
    notices = []
    SavingRun(gcs.location, STATE, recorder=SimpleNamespace(notice=lambda *notice: notices.append(notice)))
    eventually(lambda: notices)
    assert notices == [(Folder(gcs.location).deletion_warning(), "warning")]
