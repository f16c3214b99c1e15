"""Damage to any record of a run is noticed and costs no weights, and no kill looks like damage."""

import re
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic.checkpoint.catalog import Catalog
from elastic.errors import CheckpointError, DamagedCheckpointError, DamagedRunError
from elastic.operations.amend import rewind_run
from elastic.runs.metrics import read_metrics
from elastic.runs.run import Run
from elastic.runs.stores.local import LocalStore
from tests.support.cli import elastic, snapshot
from tests.support.saves import one_rank
from tests.support.stories import kept, steps_on_disk, train

BEST, MILESTONE, HEAD = "step-00000002-a0001", "step-00000003-a0001", "step-00000007-a0003"
KEPT = {2: ["best"], 3: ["every"], 6: ["last", "every"], 7: ["last"]}


@pytest.fixture(scope="module", autouse=True)
def group():
    with one_rank():
        yield


@pytest.fixture(scope="module")
def sound(group, tmp_path_factory):
    """Three drivers, and a rewind that set step 7 aside. `old` has the run as it was after the first."""
    folder = tmp_path_factory.mktemp("sound")
    train(folder / "run", [3.0, 1.0, 2.0, 4.0], every=3)
    shutil.copytree(folder / "run", folder / "old")
    train(folder / "run", [5.0, 6.0, 7.0], every=3)
    rewind_run(Run(folder / "run"), 6, skip=[8])
    train(folder / "run", [8.0], every=3)
    assert kept(folder / "run") == KEPT
    return folder / "run"


@pytest.fixture
def run(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "run")


def verified(location):
    return elastic("checkpoints", location, "--verify")


def told(location):
    """All that a user or a restart learns from the records."""
    run = Run(location)
    return run.record(), run.history().events, read_metrics(run), kept(location)


def shards(location):
    return {path.relative_to(location): path.read_bytes() for path in Path(location).rglob("*.safetensors")}


def change_a_digit(path, place):
    """Never that of the format, which would make the file a later release's."""
    data = bytearray(path.read_bytes())
    digits = [one.start() for one in re.finditer(rb'(?<!"format":)(?<!"format": )\d', data)]
    # A float's last digit may not change its value.
    digits = [at for at in digits if not re.search(rb"\.\d{5,}$", data[:at])]
    at = digits[int(place * (len(digits) - 1))]
    data[at] = ord("1") if data[at] != ord("1") else ord("2")
    path.write_bytes(data)


def cut(path, place):
    data = path.read_bytes().rstrip()
    path.write_bytes(data[: int(place * (len(data) - 1))])


def overwrite_with_a_neighbour(path, place):
    others = sorted(set(path.parent.glob("*.json*")) - {path}) or [path.parent / "layout.json"]
    shutil.copy(others[int(place * (len(others) - 1))], path)


harms = st.sampled_from(
    [
        change_a_digit,
        cut,
        overwrite_with_a_neighbour,
        lambda path, place: path.unlink(),
        lambda path, place: path.write_bytes(b"[" * 100_000),
    ]
)


@pytest.mark.parametrize("files", ["run.json", "journal/0*.json", "checkpoints/*[236]-a*/manifest.json"])
@settings(max_examples=15)
@given(harm=harms, which=st.floats(0, 1), place=st.floats(0, 1))
def test_a_record_with_a_spare_is_named_and_put_back_by_the_next_driver(sound, files, harm, which, place):
    with tempfile.TemporaryDirectory() as folder:
        run, warnings = shutil.copytree(sound, Path(folder) / "run"), []
        paths = sorted(run.glob(files))
        path = paths[int(which * (len(paths) - 1))]
        name = path.parent.name if path.name == "manifest.json" else str(path)
        harm(path, place)

        result = verified(run)
        assert result.code == 1 and name in result.err
        assert "manifest" in files or told(run) == told(sound)
        assert train(run, [], warnings.append, every=3) == 7
        assert any(name in warning for warning in warnings)
        assert verified(run).code == 0
        assert path.read_bytes() == (sound / path.relative_to(run)).read_bytes()
        assert shards(run) == shards(sound)


@settings(max_examples=15)
@given(harm=harms, which=st.floats(0, 1), place=st.floats(0, 1))
def test_a_record_with_no_sound_copy_stops_the_driver_by_name_and_nothing_is_deleted(
    sound, harm, which, place
):
    with tempfile.TemporaryDirectory() as folder:
        run = shutil.copytree(sound, Path(folder) / "run")
        # But for the last entry, the run's end, whose loss leaves what a killed driver would.
        paths = [run / "run.json", *sorted(run.glob("journal/0*.json"))[:-1]]
        path = paths[int(which * (len(paths) - 1))]
        harm(path, place)
        (run / "spare" / path.relative_to(run)).unlink()
        before = snapshot(run)

        with pytest.raises(DamagedRunError, match=re.escape(str(path))):
            train(run, [1.0])
        assert verified(run).code == 2
        assert snapshot(run).items() >= before.items()


@settings(max_examples=25)
@given(harm=harms, which=st.floats(0, 1), place=st.floats(0, 1))
def test_a_row_of_metrics_is_right_or_its_loss_is_told(sound, harm, which, place):
    with tempfile.TemporaryDirectory() as folder:
        run = shutil.copytree(sound, Path(folder) / "run")
        paths = sorted(run.glob("metrics/*"))
        harm(paths[int(which * (len(paths) - 1))], place)

        result, right = elastic("metrics", run), read_metrics(Run(sound))
        assert f"warning: {run / 'metrics'}" in result.err.replace("the first line of ", "")
        assert all(row.items() <= right[row["step"] - 1].items() for row in result.json_lines())
        assert verified(run).code == 1
        assert train(run, [], every=3) == 7


def test_a_journal_that_is_an_old_copy_is_brought_up_to_date_from_the_spare(sound, run):
    shutil.rmtree(run / "journal")
    shutil.copytree(sound.parent / "old/journal", run / "journal")
    assert told(run) == told(sound)
    assert train(run, [9.0], every=3) == 7
    history = Run(run).history()
    assert (history.last_attempt, history.skipped_steps, verified(run).code) == (4, {8}, 0)


@pytest.mark.parametrize("witness", ["checkpoints", "metrics", "progress"])
def test_with_the_spare_as_old_any_later_attempts_work_gives_it_away(sound, tmp_path, witness):
    run = shutil.copytree(sound.parent / "old", tmp_path / "run")
    shutil.copytree(sound / witness, run / witness, dirs_exist_ok=True)
    before = shards(run)
    with pytest.raises(DamagedRunError, match=rf"journal/00000004\.json is missing.*old copy.*{witness}/"):
        train(run, [1.0])
    assert shards(run) == before and len(Run(run).history().events) == 3


def test_a_record_of_another_run_is_not_believed(run, tmp_path):
    train(tmp_path / "other", [1.0])
    shutil.copy(tmp_path / "other/run.json", run)
    with pytest.raises(DamagedRunError, match="one is from another run"):
        Run.open(run)


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ([f"checkpoints/{BEST}"], BEST),
        ([f"checkpoints/{MILESTONE}"], MILESTONE),
        ([f"checkpoints/{HEAD}/manifest.json"], HEAD),
        ([f"checkpoints/{BEST}/manifest.json", "spare"], BEST),
        ([f"checkpoints/{MILESTONE}/manifest.json", "spare"], MILESTONE),
        ([f"checkpoints/{HEAD}", "spare"], HEAD),
        (["checkpoints"], HEAD),
        (["checkpoints", "spare", "last-commit.json"], "step 7"),
    ],
)
def test_verify_notices_what_is_missing(run, lost, named):
    for path in (run / name for name in lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before, result = snapshot(run), verified(run)
    assert result.code == 1 and named in result.err and "every checksum" not in result.out
    assert snapshot(run) == before


def test_shards_with_no_manifest_and_no_spare_outlast_every_later_save(run):
    shutil.rmtree(run / "spare")
    for name in (BEST, MILESTONE, HEAD):
        (run / "checkpoints" / name / "manifest.json").unlink()
    before = shards(run)
    assert train(run, [0.5, 0.4, 0.3, 0.2], every=3) == 6
    train(run, [0.1], every=3)
    assert shards(run).items() >= before.items()
    assert {BEST, MILESTONE} == set(Catalog(Run(run)).survey().unreadable)


@pytest.mark.parametrize(("rewind", "lost"), [(False, [3, 4]), (True, [1])])
def test_with_no_spares_neither_a_lost_head_nor_a_rewind_makes_litter(tmp_path, rewind, lost):
    train(tmp_path, [2.0, 3.0, 4.0, 1.0], last=4)
    if rewind:
        # Step 1 is the best of the run as it then stands, though step 4, set aside, has a lower loss.
        rewind_run(Run(tmp_path), 1)
        train(tmp_path, [5.0, 6.0, 7.0, 8.0], last=1)
    shutil.rmtree(tmp_path / "spare")
    for step in lost:
        (tmp_path / f"checkpoints/step-{step:08d}-a0001/manifest.json").unlink()
    assert f"step-{lost[0]:08d}" in verified(tmp_path).err
    train(tmp_path, [])
    assert set(lost) <= set(steps_on_disk(tmp_path))


def test_a_checkpoint_that_is_put_back_counts_again(sound, run):
    shutil.rmtree(run / "checkpoints" / BEST)
    train(run, [], every=3)
    shutil.copytree(sound / "checkpoints" / BEST, run / "checkpoints" / BEST)
    assert (kept(run), verified(run).code) == (KEPT, 0)


@pytest.mark.parametrize("has_spare", [True, False])
@pytest.mark.parametrize(("which", "name"), [("best", BEST), ("latest", HEAD), (3, MILESTONE)])
def test_no_other_checkpoint_stands_in_for_the_one_asked_for(run, which, name, has_spare):
    (run / "checkpoints" / name / "manifest.json").unlink()
    if not has_spare:
        shutil.rmtree(run / "spare")
    with pytest.raises(DamagedCheckpointError, match=name) as caught:
        Catalog(Run(run)).select(which)
    assert ("--repair" in str(caught.value)) == has_spare
    assert Catalog(Run(run)).select(6).step == 6


def test_repair_mends_what_a_driver_would_not(tmp_path):
    for _ in range(6):
        train(tmp_path, [1.0], best=0, last=1)
    assert (tmp_path / "journal/summary.json").exists()
    for name in (
        "journal/00000002.json",
        "checkpoints/step-00000006-a0006/manifest.json",
        "last-commit.json",
    ):
        (tmp_path / name).write_text("{}")
    with pytest.raises(CheckpointError, match="--repair"):
        train(tmp_path, [1.0])
    assert elastic("checkpoints", tmp_path, "--repair").code == 0
    (tmp_path / "spare/checkpoints/step-00000006-a0006.json").write_text("{}")
    assert [verified(tmp_path).code, elastic("checkpoints", tmp_path, "--repair", "--verify").code] == [1, 0]
    assert train(tmp_path, []) == 6


@pytest.mark.long
def test_a_run_in_a_bucket_is_mended_too(s3):
    run = Run(s3.location)
    train(s3.location, [1.0, 2.0, 3.0], last=1)
    for name in ("run.json", "journal/00000003.json", "checkpoints/step-00000001-a0001/manifest.json"):
        run.folder.delete(name)
    assert verified(s3.location).code == 1
    assert train(s3.location, [4.0], last=1) == 3
    assert (verified(s3.location).code, steps_on_disk(s3.location)) == (0, [1, 4])


def test_a_kill_between_any_two_writes_leaves_no_damage(tmp_path, monkeypatch):
    run, moments, lock = tmp_path / "run", [], threading.RLock()

    def copying_after(change):
        def changed(store, path, *arguments):
            with lock:
                result = change(store, path, *arguments)
                if (run / "run.json").exists() and not re.search("/(lease|progress)/|shard|assets", path):
                    moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
                return result

        return changed

    with monkeypatch.context() as patch:
        for name in ("write", "create", "delete", "delete_tree"):
            patch.setattr(LocalStore, name, copying_after(getattr(LocalStore, name)))
        train(run, [2.0, 1.0, 3.0, 4.0], every=2, last=1)
        train(run, [0.5, 5.0], last=1)
        rewind_run(Run(run), 5)
        elastic("checkpoints", run, "--delete", "held", "--delete", "rewound")

    assert len(moments) > 60 and steps_on_disk(run) == [5]
    for moment in moments:
        result, before = verified(moment), kept(moment)
        assert (result.code, result.err) == (0, ""), moment
        shutil.rmtree(moment / "lease")  # Its holder, this process, is alive.
        warnings = []
        assert train(moment, [], warnings.append, every=2, last=1) == max(before, default=0)
        assert [text for text in warnings if "still holding" not in text] == []
        assert (kept(moment), verified(moment).code) == (before, 0)
        assert len(steps_on_disk(moment)) == len(before) + len(Catalog(Run(moment)).survey().rewound)
