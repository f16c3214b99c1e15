"""After a crash the run goes on from the last completed step, and is the run that never crashed."""

import pytest

from elastic.checkpoint.catalog import Catalog
from elastic.runs.events import Restored
from elastic.runs.progress import read_progress
from elastic.training.faults import Fault
from elastic.training.local import WorkerLostError, train_locally
from tests.support.nodes import Nodes
from tests.support.runs import column, run_of, tiny_config, trajectory


def config_of(folder, name="run", stage=2, **checkpoint):
    saves = {"every": 1000, "copy_every": 1, "keep_best": 2, "keep_last": 1, "keep_every": 5} | checkpoint
    return tiny_config(folder, name, stage, train={"exact": True}, checkpoint=saves)


def outcome_of(config):
    kept = [(one.step, one.kept_for, one.eval_loss, one.digest) for one in Catalog(run_of(config)).kept()]
    folders = [entry.name for entry in Catalog(run_of(config)).folder.list()]
    assert len(folders) == len(kept)
    assert not run_of(config).damage
    return trajectory(config) | {"kept": kept}


def restores(config):
    events = run_of(config).history().events
    return [(one.step, one.restored_from) for one in events if isinstance(one, Restored)]


def crash(config, host):
    with pytest.raises(WorkerLostError):
        train_locally(config, len(host.placement), host=host)


def finish(config, host):
    assert train_locally(config, len(host.placement), host=host).kind == "finished"


def once_copied(step):
    return Fault("kill", step, "copy.done")


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    config = config_of(tmp_path_factory.mktemp("steady"))
    train_locally(config)
    return outcome_of(config)


@pytest.fixture
def nodes():
    with Nodes("abc") as started:
        yield started


@pytest.mark.parametrize("stage", [0, pytest.param(1, marks=pytest.mark.long), 2, 3])
def test_a_killed_worker_and_a_lost_node_cost_no_step_at_any_size(tmp_path, nodes, steady, stage):
    config = config_of(tmp_path, stage=stage)
    crash(config, nodes.host("ab", once_copied(3)))
    # The save of step 5 never commits, so the last attempt must make it before it goes on from step 7.
    crash(config, nodes.host("abb", once_copied(7), stall_saves_from=5))
    nodes.lose("a")
    finish(config, nodes.host("cb"))
    assert restores(config) == [(0, None), (3, "memory"), (7, "memory")]
    assert outcome_of(config) == steady
    assert column(config, "workers") == [2] * 3 + [3] * 4 + [2] * 5
    assert {one.attempt for node in "bc" for one in nodes.headers(node).values()} == {3}


def test_a_node_and_its_twin_together_send_the_run_back_to_storage(tmp_path, nodes, steady):
    config = config_of(tmp_path)
    crash(config, nodes.host("abc", once_copied(8), stall_saves_from=8))
    nodes.lose("a", "b")
    finish(config, nodes.host("c"))
    assert restores(config)[1] == (5, "storage")
    assert outcome_of(config) == steady


def test_a_kill_during_a_copy_leaves_the_one_before_it(tmp_path, nodes, steady):
    config = config_of(tmp_path)
    crash(config, nodes.host("ab", Fault("kill", 3, "copy.begin", rank=1)))
    # Rank 1's own copy of step 7 is whole and its twin is not, and then its node goes.
    crash(config, nodes.host("ab", Fault("kill", 7, "copy.sealed", rank=1)))
    nodes.lose("b")
    finish(config, nodes.host("a"))
    assert restores(config)[1:] == [(2, "memory"), (6, "memory")]
    assert outcome_of(config) == steady


def test_kills_during_a_recovery_lose_neither_the_step_nor_the_save_that_is_owed(tmp_path, nodes, steady):
    config = config_of(tmp_path)
    crash(config, nodes.host("ab", once_copied(7), stall_saves_from=5))
    crash(config, nodes.host("ab", Fault("kill", 0, "restore")))
    crash(config, nodes.host("ab", Fault("kill", 5, "save.shards_gathered"), Fault("kill", 8, rank=1)))
    finish(config, nodes.host("b"))
    assert restores(config)[1:] == [(7, "memory"), (7, "memory")]
    assert outcome_of(config) == steady


def test_a_damaged_copy_is_read_from_its_twin_and_with_both_damaged_is_passed_over(tmp_path, nodes, steady):
    config = config_of(tmp_path)
    crash(config, nodes.host("ab", Fault("kill", 4, "copy.begin")))
    nodes.flip_a_bit("b", step=3, writer=1)
    crash(config, nodes.host("ab", Fault("kill", 8, "copy.begin")))
    nodes.flip_a_bit("a", step=7, writer=1)
    nodes.flip_a_bit("b", step=7, writer=1)
    finish(config, nodes.host("ab"))
    assert restores(config)[1] == (3, "memory")
    assert restores(config)[2][0] < 7
    assert outcome_of(config) == steady


def test_the_last_save_is_made_by_an_attempt_that_has_no_step_left(tmp_path, nodes, steady):
    config = config_of(tmp_path)
    crash(config, nodes.host("ab", once_copied(12), stall_saves_from=12))
    finish(config, nodes.host("c"))
    assert restores(config)[1] == (12, "memory")
    assert outcome_of(config) == steady


def test_a_handover_does_not_wait_for_the_save_in_flight(tmp_path, nodes, steady):
    config = config_of(tmp_path, copy_every=100)
    outcome = train_locally(config, 1, host=nodes.host("a", stall_saves_from=5, hand_over_at=7))
    assert (outcome.kind, outcome.step, Catalog(run_of(config)).latest().step) == ("handed_over", 7, 4)
    finish(config, nodes.host("bc"))
    assert restores(config)[1] == (7, "memory")
    assert outcome_of(config) == steady


def test_early_stopping_comes_at_the_same_step(tmp_path, nodes):
    def config(name):
        saves = {"every": 1000, "copy_every": 1, "min_improvement": 0.5}
        return tiny_config(tmp_path, name, checkpoint=saves, eval={"every": 2, "patience": 3})

    assert train_locally(config("steady")).step == 8
    crash(config("killed"), nodes.host("a", once_copied(7)))
    assert train_locally(config("killed"), host=nodes.host("a")).step == 8
    assert restores(config("killed"))[1] == (7, "memory")
    assert outcome_of(config("killed")) == outcome_of(config("steady"))


def test_with_too_little_memory_there_are_no_copies_and_a_handover_saves(tmp_path):
    config = config_of(tmp_path)
    with Nodes("ab", room=1000) as nodes:
        outcome = train_locally(config, 2, host=nodes.host("ab", hand_over_at=2))
        assert not nodes.memories["a"].files()
    assert (outcome.kind, Catalog(run_of(config)).latest().step) == ("paused", 2)
    copying = read_progress(run_of(config)).copying
    assert copying.every is None
    assert "node a has 0.0 GB to spare" in copying.detail
