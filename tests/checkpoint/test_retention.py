"""The keeper, over real commits of a tiny state."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic.checkpoint.catalog import Catalog
from elastic.checkpoint.manifest import MANIFEST, Retention, checkpoint_name, step_and_attempt
from elastic.checkpoint.retention import Keeper, discard
from elastic.errors import CheckpointError, LeaseLostError
from elastic.runs.events import Rewound
from elastic.runs.holders import Renewal, write_heartbeat
from tests.support.saves import SavingRun, one_rank, random_state

BEST_AND_LAST = Retention(keep_best=1, keep_last=1)


@pytest.fixture(scope="module", autouse=True)
def group():
    with one_rank():
        yield


class Kept:
    def __init__(self, folder, retention=BEST_AND_LAST):
        self.saving = SavingRun(folder, random_state(64), retention=retention)
        self.keeper = Keeper(self.saving.run)
        self.keeper.begin_attempt(self.saving.writer)

    def save(self, step, loss=None, reported=True):
        name = self.saving.save(step, eval_loss=loss)
        if reported:
            self.keeper.register(self.saving.writer, name)
            self.keeper.flush()
        return name

    def restart(self, new_driver=False):
        self.keeper = Keeper(self.saving.run) if new_driver else self.keeper
        self.saving.begin_attempt(self.keeper.durable_step())
        return self.keeper.begin_attempt(self.saving.writer)

    def folder(self, name):
        return self.saving.catalog.folder / name

    def on_disk(self):
        return [step_and_attempt(one.name)[0] for one in self.saving.catalog.folder.list()]


saves = st.tuples(
    st.none() | st.integers(1, 5).map(float), st.sampled_from(["report", "report", "worker", "driver"])
)


@settings(max_examples=25)
@given(st.lists(saves, min_size=1, max_size=8), st.integers(0, 2), st.integers(1, 2))
def test_what_is_left_does_not_depend_on_who_died_before_reporting(story, best, last):
    with tempfile.TemporaryDirectory() as folder:
        run = Kept(Path(folder), Retention(keep_best=best, keep_last=last, keep_every=4))
        for step, (loss, then) in enumerate(story, 1):
            name = run.save(step, loss, reported=then == "report")
            if then != "report":
                assert run.restart(new_driver=then == "driver").checkpoint == name
        run.keeper.close()

        steps = range(1, len(story) + 1)
        ranked = sorted((loss, step) for step, (loss, _) in enumerate(story, 1) if loss)
        assert run.on_disk() == sorted({*steps[-last:], *steps[3::4], *(step for _, step in ranked[:best])})


def test_a_save_reads_no_manifest_of_a_milestone(tmp_path, monkeypatch):
    run = Kept(tmp_path, Retention(keep_best=0, keep_last=1, keep_every=2))
    for step in range(1, 9):
        run.save(step)
    read, manifest = [], Catalog.manifest
    monkeypatch.setattr(Catalog, "manifest", lambda self, name: read.append(name) or manifest(self, name))
    assert {run.save(9)} == set(read)


def test_a_best_whose_manifest_is_damaged_does_not_cost_the_second_best(tmp_path):
    run = Kept(tmp_path)
    best = run.save(1, 1.0)
    run.save(2, 2.0)
    run.folder(best).write(MANIFEST, b"{")
    run.save(3, 3.0)
    assert [(one.step, one.kept_for) for one in run.keeper.checkpoints] == [(2, ["best"]), (3, ["last"])]


def test_a_save_in_flight_is_spared_and_one_that_was_killed_is_swept(tmp_path):
    run = Kept(tmp_path)
    run.save(1)
    run.folder(checkpoint_name(2, 1)).write("shard-00000.safetensors", b"killed")
    run.restart()
    run.folder(checkpoint_name(3, 2)).write("shard-00000.safetensors", b"in flight")
    assert run.keeper.follow_restore(run.saving.writer)
    run.keeper.flush()
    assert run.on_disk() == [1, 3]


def test_a_checkpoint_that_cannot_be_deleted_holds_up_neither_the_run_nor_the_others(s3, caplog):
    run = Kept(f"{s3.location}/run")
    held = run.save(1)
    s3.proxy.rule = lambda request: 403 if request.method == "DELETE" and held in request.path else None
    for step in (2, 3, 4):
        run.save(step)
    run.keeper.close()
    assert run.on_disk() == [1, 4] and f"{held} is not deleted yet" in caplog.text
    s3.proxy.heal()
    run.save(5)
    assert run.on_disk() == [5]


def test_an_attempt_that_was_replaced_has_no_say(tmp_path):
    run = Kept(tmp_path)
    run.save(1)
    replaced, unreported = run.saving.writer, run.save(2, reported=False)
    run.restart()
    run.keeper.register(replaced, unreported)
    run.keeper.flush()
    assert run.on_disk() == [1, 2]
    with pytest.raises(LeaseLostError):
        run.keeper.begin_attempt(replaced)


def test_a_keeper_that_has_not_heard_of_a_newer_attempt_deletes_nothing(tmp_path):
    run = Kept(tmp_path)
    run.save(1)
    replaced, unreported = run.saving.writer, run.save(2, reported=False)
    run.saving.run.begin_attempt(1, 1, "worker_lost")
    run.keeper.register(replaced, unreported)
    with pytest.raises(LeaseLostError):
        run.keeper.flush()
    assert run.on_disk() == [1, 2]


def test_a_run_that_has_lost_its_checkpoints_is_not_offered_a_fresh_start(tmp_path):
    run = Kept(tmp_path)
    run.folder(run.save(1)).delete_all()
    with pytest.raises(CheckpointError, match="will not start again from zero"):
        Keeper(run.saving.run).begin_attempt(run.saving.writer)


def test_discarding_takes_only_what_was_set_aside(tmp_path):
    run = Kept(tmp_path, Retention(keep_best=0, keep_last=3))
    names = [run.save(step) for step in (1, 2, 3)]
    run.saving.run.append(Rewound(attempt=1, step=1), 1)
    write_heartbeat(run.saving.run.folder, 1, Renewal(count=1, released=True))
    assert discard(run.saving.run, ["rewound", "damaged"]) == names[1:]
    assert run.on_disk() == [1]
