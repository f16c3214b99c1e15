"""A slow node and one that computes wrongly, among separate raylets."""

import contextlib
import os
import signal

import pytest

from elastic.cluster.drill.stage import Stage
from elastic.config.load import load_config
from elastic.reports.status import read_status
from elastic.runs.audits import Mismatch
from elastic.runs.events import Rewound
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from tests.support.runs import tiny_config, trajectory
from tests.support.staging import attempts, survivors

pytestmark = pytest.mark.ray

SETTINGS = {
    "train": {"steps": 50, "global_batch": 4, "exact": True},
    "eval": {"every": 10},
    "checkpoint": {"every": 4, "copy_every": 1},
    "guard": {"audit_every": 5},
    "cluster": {"min_workers": 2, "max_workers": 2},
}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    config = tiny_config(tmp_path_factory.mktemp("undisturbed"), **SETTINGS)
    train_locally(config)
    return trajectory(config)


@contextlib.contextmanager
def held_at_step_7(folder, nodes):
    with contextlib.closing(Stage(folder, nodes)) as stage:
        driver = stage.driver(load_config(tiny_config(folder, **SETTINGS)), leave_slow_nodes=True)
        driver.gate().close(7)
        yield stage, driver, stage.hold(driver.start(warm=True), 7)


def test_a_run_leaves_a_wrong_node_and_then_a_slow_one_and_is_the_same_run(tmp_path, undisturbed):
    with held_at_step_7(tmp_path, 3) as (stage, driver, held):
        driver.set_defect(held[0].node_id, Fault("wrong_arithmetic", 7))
        after = stage.hold(driver, 7, after_attempt=1)
        assert held[0].node_id not in {one.node_id for one in after}
        stage.add_node()
        slow = stage.strike(driver, Fault("slow_worker", 12, rank=1, slowdown=20))
        driver.gate().open()
        assert driver.wait() == 0, driver.output()
    assert (slow.reasons, slow.steps_lost, slow.restored_from) == (["slow"], 0, "memory")
    assert attempts(driver)[:2] == [("start", 2, 0), ("corruption", 2, 4)]
    assert survivors(driver)[0] == 0
    assert [one.rank for one in read_status(driver.run).attempts[1].stragglers] == [1]
    assert f"rank 0 on node {held[0].node_id[:8]} computed wrongly at step 10" in driver.output()
    assert f"rank 1 on node {after[1].node_id[:8]} is slow" in driver.output()
    assert trajectory(driver.config) == undisturbed


@pytest.mark.long
def test_a_run_that_needs_a_wrong_node_waits_for_another(tmp_path, undisturbed):
    with held_at_step_7(tmp_path, 2) as (stage, driver, held):
        driver.set_defect(held[1].node_id, Fault("wrong_arithmetic", 7))
        driver.gate().open()
        driver.until(lambda: "computes wrongly" in read_status(driver.run).detail)
        stage.add_node()
        assert driver.wait() == 0, driver.output()
    assert attempts(driver) == [("start", 2, 0), ("corruption", 2, 4), ("corruption", 2, 4)]
    assert trajectory(driver.config) == undisturbed


@pytest.mark.long
def test_a_wrong_node_is_left_though_a_worker_dies_before_the_verdict_is_returned(tmp_path, undisturbed):
    with held_at_step_7(tmp_path, 3) as (stage, driver, held):
        mismatch = Mismatch(step=6, culprits=[held[0].node_id])
        driver.run.append(Rewound(attempt=1, step=0, automatic=True, cause="outvoted", mismatch=mismatch), 1)
        os.kill(held[1].pid, signal.SIGKILL)
        assert held[0].node_id not in {one.node_id for one in stage.hold(driver, 7, after_attempt=1)}
        driver.gate().open()
        assert driver.wait() == 0, driver.output()
    assert attempts(driver) == [("start", 2, 0), ("worker_lost", 2, 0)]
    assert trajectory(driver.config) == undisturbed


@pytest.mark.long
def test_a_wrong_node_is_left_though_another_is_preempted_before_the_verdict(tmp_path, undisturbed):
    with held_at_step_7(tmp_path, 4) as (stage, driver, held):
        mismatch = Mismatch(step=6, culprits=[held[0].node_id])
        driver.run.append(Rewound(attempt=1, step=0, automatic=True, cause="outvoted", mismatch=mismatch), 1)
        preempted, handover = stage.cluster.node(held[1].node_id), driver.gate("copy.begin")
        handover.close(7)
        stage.cluster.drain(preempted)
        driver.until(handover.held)
        stage.remove_node(preempted)
        handover.open()
        assert held[0].node_id not in {one.node_id for one in stage.hold(driver, 7, after_attempt=1)}
        driver.gate().open()
        assert driver.wait() == 0, driver.output()
    assert attempts(driver) == [("start", 2, 0), ("preempted", 2, 0)]
    assert trajectory(driver.config) == undisturbed
