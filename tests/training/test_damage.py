"""Whatever happens to a save, the run goes on from a sound checkpoint and ends the same."""

import json
import os
import shutil

import pytest

from elastic.checkpoint.catalog import Catalog
from elastic.checkpoint.verify import verify
from elastic.errors import CheckpointError, DamagedCheckpointError, NewerFormatError, StorageError
from elastic.runs.progress import read_progress
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from tests.support.runs import run_of, start_steps, tiny_config, train_until_killed, trajectory


def config_in(folder, **changes):
    return tiny_config(folder, train={"steps": 8}, checkpoint={"keep_best": 0}, **changes)


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    config = config_in(tmp_path_factory.mktemp("steady"))
    train_locally(config, 2)
    return trajectory(config)


@pytest.fixture(scope="module")
def paused_storage(tmp_path_factory):
    config = config_in(tmp_path_factory.mktemp("paused"))
    train_locally(config, 2, [Fault("pause", 6)])
    return config["storage"]


@pytest.fixture
def paused(paused_storage, tmp_path):
    """A run of two workers, with checkpoints at steps 4 and 6."""
    config = config_in(tmp_path)
    shutil.copytree(paused_storage, config["storage"])
    return config


def folders(config):
    return sorted((run_of(config).folder.local_path / "checkpoints").iterdir())


def warnings(config):
    return [notice.text for notice in read_progress(run_of(config)).notices if notice.level == "warning"]


def flip(path):
    data = bytearray(path.read_bytes())
    # The middle of a manifest may be the last digit of a float, which can change and be the same number.
    data[data.index(b'"digest": "') + 12 if path.name == "manifest.json" else len(data) // 2] ^= 0x01
    path.write_bytes(data)


def test_a_kill_at_each_phase_of_a_save_and_a_deletion_loses_nothing(tmp_path, steady):
    config = config_in(tmp_path)
    kills = [
        (Fault("kill", 2, "save.shard_written"), None),
        (Fault("kill", 4, "save.begin", rank=1), 2),
        (Fault("kill", 4, "save.shard_written", rank=1), 2),
        (Fault("kill", 4, "save.shards_gathered"), 2),
        (Fault("kill", 4, "save.committed"), 4),
        (Fault("kill", 6, "delete.uncommitted"), 6),
        (Fault("kill", 8, "snapshot", rank=1), 6),
        (Fault("kill", 8, "delete.done"), 8),
    ]
    for fault, durable in kills:
        train_until_killed(config, 2, fault)
        kept = Catalog(run_of(config)).kept()
        assert (kept[-1].step if kept else None) == durable, fault
        for checkpoint in kept:
            verify(checkpoint)
        assert len(folders(config)) <= 3, "leftovers pile up"
    train_locally(config, 2)
    assert trajectory(config) == steady
    assert [folder.name[:13] for folder in folders(config)] == ["step-00000006", "step-00000008"]


DAMAGE = {
    "flipped byte in a shard": lambda folder: flip(folder / "shard-00001.safetensors"),
    "missing shard": lambda folder: (folder / "shard-00000.safetensors").unlink(),
    "truncated shard": lambda folder: os.truncate(folder / "shard-00001.safetensors", 9000),
    "flipped byte in an index": lambda folder: flip(folder / "shard-00001.json"),
    "flipped byte in the tokenizer": lambda folder: flip(folder / "assets/tokenizer/tokenizer.json"),
    "flipped byte in the manifest": lambda folder: flip(folder / "manifest.json"),
    "missing manifest": lambda folder: (folder / "manifest.json").unlink(),
    "missing folder": shutil.rmtree,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_for_the_newest_sound_one(paused, steady, damage):
    newest = Catalog(run_of(paused)).latest()
    DAMAGE[damage](newest.folder.local_path)
    if "manifest" not in damage:
        with pytest.raises(DamagedCheckpointError):
            verify(newest)

    train_locally(paused, 2)

    assert start_steps(paused) == [0, 4]
    assert [newest.name in text and "set aside" in text for text in warnings(paused)] == [True]
    assert list(run_of(paused).history().damaged) == [newest.name]
    assert newest.folder.local_path.exists() == (damage != "missing folder")
    assert trajectory(paused) == steady


@pytest.mark.parametrize(
    "damage", ["flipped byte in a shard", "flipped byte in the manifest", "missing folder"]
)
def test_with_no_sound_checkpoint_the_run_refuses_until_one_is_put_back(paused, steady, tmp_path, damage):
    oldest = folders(paused)[0]
    shutil.copytree(oldest, tmp_path / "backup")
    for folder in folders(paused):
        DAMAGE[damage](folder)
    before = folders(paused)

    with pytest.raises(CheckpointError, match=r"no sound checkpoint.*will not start again from zero"):
        train_locally(paused, 2)
    assert folders(paused) == before

    shutil.copytree(tmp_path / "backup", oldest, dirs_exist_ok=True)
    train_locally(paused, 2)
    assert trajectory(paused) == steady


def test_damaged_checkpoints_do_not_pile_up(paused):
    for _ in range(4):
        flip(Catalog(run_of(paused)).latest().folder.local_path / "shard-00000.safetensors")
        train_locally(paused, 1, [Fault("pause", 6)])
    assert len(run_of(paused).history().damaged) == 4
    assert len(folders(paused)) == 4, "two kept, and two to look into"


def test_a_newer_format_is_refused_and_left_alone(paused):
    path = folders(paused)[-1] / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(NewerFormatError, match="upgrade elastic"):
        train_locally(paused)
    assert len(folders(paused)) == 2


def test_a_full_disk_fails_the_save_by_name_and_harms_nothing(small_disk, paused_storage, tmp_path, steady):
    config = config_in(tmp_path, storage=str(small_disk / "runs"))
    shutil.copytree(paused_storage, config["storage"])
    (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - 120_000))

    with pytest.raises(StorageError, match="No space left"):
        train_locally(config, 2)
    assert [checkpoint.step for checkpoint in Catalog(run_of(config)).kept()] == [4, 6]

    (small_disk / "ballast").unlink()
    train_locally(config, 2)
    assert trajectory(config) == steady
    assert len(folders(config)) == 2
