"""Real drivers on a cluster of separate raylets. In exact mode, every run must end as the undisturbed one."""

import contextlib
import os
import signal
import time
from itertools import product
from pathlib import Path

import psutil
import pytest

from elastic.checkpoint.catalog import Catalog
from elastic.cluster.drill.amending import create_with_course
from elastic.cluster.drill.damage import copy_files
from elastic.cluster.drill.driver_process import DriverProcess
from elastic.cluster.drill.stage import Stage
from elastic.cluster.embedded.cluster import LOCAL_VARIABLE
from elastic.cluster.warm.pool import POOL_VARIABLE
from elastic.config.load import load_config
from elastic.operations.amend import amend_run
from elastic.reports.status import read_status
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from tests.support.runs import merged, tiny_config, trajectory
from tests.support.spot import MockMetadataService
from tests.support.staging import (
    ROOT,
    attempts,
    await_no_survivor,
    elastic,
    eventually,
    fork_server_and_forks,
    survivors,
)

pytestmark = pytest.mark.ray

SETTINGS = {
    "train": {"steps": 32, "global_batch": 6, "exact": True},
    "eval": {"every": 8},
    "checkpoint": {"every": 4, "copy_every": 1},
    "cluster": {"max_workers": 3, "grow_after": 0},
}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    config = tiny_config(tmp_path_factory.mktemp("undisturbed"), **SETTINGS)
    train_locally(config, 1)
    return trajectory(config)


@pytest.fixture(scope="module")
def shared_stage(tmp_path_factory):
    with contextlib.closing(Stage(tmp_path_factory.mktemp("stage"), 0)) as stage:
        yield stage


@pytest.fixture
def stage(shared_stage, monkeypatch):
    """Two nodes."""
    monkeypatch.chdir(ROOT)
    while len(shared_stage.nodes) > 2:
        shared_stage.remove_node(shared_stage.nodes[-1])
    while len(shared_stage.nodes) < 2:
        shared_stage.add_node()
    yield shared_stage
    shared_stage.kill_drivers()


@pytest.fixture
def trouble(tmp_path):
    return tmp_path / "trouble"


@pytest.fixture
def cast(stage, tmp_path, trouble):
    """Makes a driver, not yet started, whose workers will be held before step 5."""

    def cast(**changes):
        task = {"type": "tests.support.troubled_tasks:Troubled", "trouble": str(trouble)}
        config = tiny_config(tmp_path, tmp_path.name, **merged(SETTINGS | {"task": task}, changes))
        driver = stage.driver(load_config(config))
        driver.gate().close(5)
        return driver

    return cast


def finish(driver):
    driver.gate().open()
    assert driver.wait() == 0, driver.output()
    return trajectory(driver.config)


def test_a_run_outlasts_lost_nodes_double_faults_a_wait_for_workers_and_hangs(
    stage, cast, trouble, undisturbed
):
    stage.add_node()
    driver = cast(cluster={"min_workers": 2, "hang_timeout": 6, "silence_timeout": 600}).start(warm=True)

    lost_leader = stage.strike(driver, Fault("kill_node", 6, rank=0))
    assert (lost_leader.workers_before, lost_leader.workers_after, lost_leader.reasons) == (
        3,
        2,
        ["node_lost"],
    )
    assert stage.strike(driver, Fault("kill_in_recovery", 10, rank=1)).reasons == ["worker_lost"] * 2

    # A worker and the other's node at once, which leaves fewer nodes than the minimum.
    held = stage.hold(driver, 14)
    os.kill(held[0].pid, signal.SIGKILL)
    stage.remove_node(stage.cluster.node(held[1].node_id))
    driver.until(lambda: "there is room for 1, cluster.min_workers is 2" in read_status(driver.run).detail)
    assert (read_status(driver.run).state, read_status(driver.run).workers) == ("running", [])
    stage.add_node()
    stage.hold(driver, 14, held[0].attempt)
    assert read_status(driver.run).detail == ""

    # A training thread hangs in a process that still answers.
    held = stage.hold(driver, 18)
    trouble.write_text("hang")
    stage.hold(driver, 18, held[0].attempt)
    hang = read_status(driver.run).attempts[-1]
    assert hang.reason == "hang" and hang.detail.startswith("rank 1 made no progress")
    stacks = Path(hang.detail.rpartition(" ")[2]).read_text()
    assert "wait_for_ever" in stacks.split("== rank ")[1]

    # A node is cut off, and comes back once the run has left it. Its worker must not linger.
    stage.add_node()
    held = stage.hold(driver, 24)
    node, zombie = stage.cluster.node(held[0].node_id), psutil.Process(held[0].pid)
    node.freeze()
    driver.gate().close(24, held[0].attempt)
    assert len(driver.until(driver.gate().held)) == 2
    assert read_status(driver.run).attempts[-1].detail.startswith("rank 0 stopped answering")
    node.thaw()
    await_no_survivor([zombie])
    stage.remove_node(node)

    assert finish(driver) == undisturbed


def idle_workers(stage, held):
    """By node: the processes that stand by."""
    busy = {one.pid for one in held}
    found = {node.node_id: [one for one in node.processes() if one.pid not in busy] for node in stage.nodes}
    return {at: one for at, those in found.items() for one in those if title_of(one) == "ray::ReusableWorker"}


def title_of(process):
    with contextlib.suppress(psutil.Error):
        return "".join(process.cmdline())


def test_survivors_keep_their_processes_and_standbys_take_the_empty_seats(stage, cast, undisturbed):
    stage.add_node()
    driver = cast(cluster={"max_workers": 2, "silence_timeout": 4}).start(warm=True)

    def at_rest(step, after_attempt=0):
        held = stage.hold(driver, step, after_attempt)
        driver.until(lambda: len(idle_workers(stage, held)) == len(stage.nodes))
        return held, idle_workers(stage, held)

    (victim, survivor), standbys = at_rest(6)
    os.kill(victim.pid, signal.SIGKILL)
    held, _ = at_rest(6, victim.attempt)
    assert {one.pid for one in held} - {one.pid for one in standbys.values()} == {survivor.pid}

    # Standbys that have died cost no attempt.
    held, standbys = at_rest(10)
    (victim,) = (one for one in held if one.pid != survivor.pid)
    for standby in standbys.values():
        standby.kill()
    os.kill(victim.pid, signal.SIGKILL)
    stage.hold(driver, 10, victim.attempt)

    # A worker that stalls for longer than a node may is no alarm, since its node's agent answers.
    held, standbys = at_rest(14)
    (victim,) = (one for one in held if one.pid != survivor.pid)
    os.kill(victim.pid, signal.SIGSTOP)
    time.sleep(6)
    assert driver.run.history().last_attempt == victim.attempt

    # Its whole node falls silent, while the survivor waits for it in a collective.
    node = stage.cluster.node(victim.node_id)
    node.freeze()
    (spare,) = standbys.keys() - {one.node_id for one in held}
    assert {one.pid for one in stage.hold(driver, 14, victim.attempt)} == {survivor.pid, standbys[spare].pid}
    assert read_status(driver.run).attempts[-1].detail.endswith("was silent for 4 s")
    stage.remove_node(node)

    assert finish(driver) == undisturbed
    assert [one[0] for one in attempts(driver)] == ["start", "worker_lost", "worker_lost", "node_lost"]
    eventually(lambda: not idle_workers(stage, []))


@pytest.mark.long
def test_a_second_kill_may_come_at_any_moment_of_a_regroup(stage, cast, undisturbed):
    driver = cast().start(warm=True)
    moments = product((0.02, 0.15, 0.5), ("survivor", "standby"))
    for step, (delay, who) in zip(range(6, 30, 4), moments, strict=True):
        first, survivor = held = stage.hold(driver, step)
        standby = driver.until(lambda held=held: idle_workers(stage, held).get(held[0].node_id))
        os.kill(first.pid, signal.SIGKILL)
        time.sleep(delay)
        os.kill((survivor if who == "survivor" else standby).pid, signal.SIGKILL)
    assert finish(driver) == undisturbed


@pytest.mark.long
def test_with_reuse_turned_off_no_process_serves_two_attempts(stage, cast, undisturbed):
    driver = cast(cluster={"reuse_workers": False}).start(warm=True)
    stage.strike(driver, Fault("kill_worker", 6))
    assert finish(driver) == undisturbed
    assert survivors(driver) == [0]


def test_notices_growth_and_stops_cost_no_step_and_none_of_the_budget(stage, cast, undisturbed):
    driver = cast(cluster={"max_failures": 0}).start(warm=True)
    stage.hold(driver, 5)
    rival = stage.driver(driver.config).start(warm=True)
    assert rival.wait() == 2
    assert f"pid {read_status(driver.run).driver.rpartition('pid ')[2]}" in rival.last_words()

    stage.strike(driver, Fault("drain", 6, rank=0))
    stage.strike(driver, Fault("add_node", 10))
    stage.strike(driver, Fault("stop", 14))

    stage.hold(driver, 18)
    assert elastic("stop", driver.run.location).returncode == 0
    status = read_status(driver.run)
    assert (driver.wait(), status.state, status.durable_step) == (3, "stopped", 18)

    # The node is taken before the handover that its notice asked for is done.
    driver.gate("copy.begin").close(22)
    held = stage.hold(driver.start(warm=True), 22)
    node = stage.cluster.node(held[1].node_id)
    stage.cluster.drain(node)
    driver.until(driver.gate("copy.begin").held)
    stage.remove_node(node)
    driver.gate("copy.begin").open()

    assert finish(driver) == undisturbed
    assert attempts(driver) == [
        ("start", 2, 0),
        ("preempted", 1, 6),
        ("grow", 2, 10),
        ("resume", 2, 14),
        ("resume", 2, 18),
        ("preempted", 1, 21),
    ]
    sources = [one.restored_from for one in read_status(driver.run).attempts]
    assert sources == [None, "memory", "memory", "storage", "storage", "memory"]


def test_a_crash_loses_no_step_unless_a_node_goes_with_its_twin_and_no_copy_outlives_the_driver(
    stage, cast, undisturbed
):
    driver = cast(checkpoint={"every": 1000}, cluster={"max_failures": 1}).start(warm=True)

    def strike(kind, step):
        # The copy of the step before is whole by then, however busy this machine is.
        driver.gate("copy.done").close(step - 1)
        stage.hold(driver, step)
        driver.until(driver.gate("copy.done").held)
        driver.gate("copy.done").open()
        recovery = stage.strike(driver, Fault(kind, step, rank=1))
        return recovery.restored_from, recovery.steps_lost

    # Two failures before the first save are more than the budget, but the run has moved between them.
    assert strike("kill_worker", 5) == ("memory", 0)
    assert strike("kill_in_copy", 7) == ("memory", 0)
    assert strike("kill_node", 11) == ("memory", 0)
    stage.strike(driver, Fault("add_node", 13))
    stage.hold(driver, 17)
    driver.until(lambda: Catalog(driver.run).latest().step == 16)
    assert strike("kill_two_nodes", 19) == ("storage", 2)

    workers = [psutil.Process(one.pid) for one in stage.hold(driver, 22)]
    assert copy_files(stage.processes())
    driver.kill()
    eventually(lambda: not copy_files(stage.processes()))
    await_no_survivor(workers)
    assert finish(driver.start(warm=True)) == undisturbed
    eventually(lambda: not copy_files(stage.processes()))


def test_a_stop_that_meets_a_crash_still_saves_the_steps_in_memory(stage, cast):
    driver = cast(checkpoint={"every": 1000}).start(warm=True)
    driver.gate("save.begin").close()
    held = stage.hold(driver, 5)
    driver.signal(signal.SIGTERM)
    driver.until(driver.gate("save.begin").held)
    os.kill(held[1].pid, signal.SIGKILL)
    driver.gate("save.begin").open()
    assert driver.wait() == 3
    assert read_status(driver.run).durable_step >= 5


def test_the_same_exception_twice_ends_the_run_with_the_users_traceback(stage, cast, trouble, undisturbed):
    driver = cast().start(warm=True)
    stage.hold(driver, 5)
    driver.until(Catalog(driver.run).latest)
    trouble.write_text("raise")
    driver.gate().open()
    assert driver.wait() == 1
    assert "rank 1 raised ZeroDivisionError at step 5" in driver.last_words()
    assert "in divide_by_zero" in driver.last_words()
    assert attempts(driver) == [("start", 2, 0), ("error", 2, 4)]
    assert survivors(driver) == [0]
    assert read_status(driver.run).state == "failed"

    trouble.write_text("allocate")
    assert driver.start("cluster.max_failures=0", warm=True).wait() == 1
    assert (
        "ran out of memory" in driver.last_words() and "train.activation_checkpointing" in driver.last_words()
    )

    trouble.unlink()
    assert finish(driver.start(warm=True)) == undisturbed


def test_a_running_run_is_amended_with_no_step_lost_and_then_outlasts_a_kill(stage, cast):
    driver = cast().start(warm=True)
    assert stage.strike(driver, Fault("amend", 7)).steps_lost == 0
    stage.strike(driver, Fault("kill_worker", 10))
    assert amend_run(driver.run, ["train.global_batch=1", "train.steps=13"]).event.at_step == 10
    result = finish(driver)
    assert attempts(driver) == [("start", 2, 0), ("amend", 2, 7), ("worker_lost", 2, 9), ("amend", 1, 10)]
    assert survivors(driver) == [2, 1, 1]

    calm = load_config(driver.config, ["name=calm"])
    create_with_course(calm, driver.run)
    train_locally(calm)
    assert result == trajectory(calm)


def test_a_run_that_is_out_of_memory_twice_lowers_its_micro_batch_and_goes_on(stage, cast, trouble):
    task = {"type": "tests.support.troubled_tasks:Cramped"}
    driver = cast(task=task, train={"exact": False, "steps": 8}).start(warm=True)
    stage.hold(driver, 5)
    driver.until(Catalog(driver.run).latest)
    trouble.touch()
    assert finish(driver)["step"] == [*range(1, 9)]
    assert attempts(driver) == [("start", 2, 0), ("error", 2, 4), ("amend", 2, 4)]
    assert "train.micro_batch=1, because the workers ran out of memory" in driver.output()


def test_a_run_goes_on_without_a_node_that_keeps_raising(stage, cast, trouble, undisturbed):
    trouble.write_text(stage.nodes[0].node_id)
    driver = cast().start(
        "task.type=tests.support.troubled_tasks:OnBrokenNode", "cluster.avoid_node_for=1800", warm=True
    )
    assert finish(driver) == undisturbed
    assert [one[:2] for one in attempts(driver)] == [("start", 2), ("error", 2), ("error", 1)]


def test_a_path_that_a_node_does_not_share_is_refused_before_any_worker_starts(stage, cast, tmp_path):
    token = {"RAY_AUTH_TOKEN_PATH": str(Path.home() / ".ray" / "auth_token")} | dict(os.environ)
    stranger = stage.cluster.add_node(env=token | {"HOME": str(tmp_path / "elsewhere")})
    try:
        storage = "~/" + os.path.relpath(tmp_path / "runs", Path.home())
        driver = cast(storage=storage).start(warm=True)
        assert driver.wait() == 2
    finally:
        stranger.kill()
    assert f"node {stranger.node_id[:8]} (127.0.0.1) does not see" in driver.last_words()
    assert attempts(driver) == []


def test_on_a_users_cluster_a_spot_notice_moves_the_run_and_the_fork_server_ends_with_it(
    stage, cast, tmp_path, undisturbed
):
    """Told only the address, this driver asks the autoscaler for room and warms the nodes itself."""
    environment = {
        k: v for k, v in stage.cluster.environment.items() if k not in (LOCAL_VARIABLE, POOL_VARIABLE)
    }
    noticed = list(stage.nodes)
    with MockMetadataService() as cloud:
        # The nodes read the notice at different moments. Needing both, the run saves at the first.
        cluster = {"min_workers": 2, "max_failures": 0, "spot_notices": "aws", "spot_endpoint": cloud.url}
        driver = DriverProcess(cast(cluster=cluster).config, tmp_path, environment)
        try:
            driver.gate().close(5)
            held = stage.hold(driver.start(), 5)
            warm = fork_server_and_forks(held[0].pid)
            cloud.give_notice()
            driver.until(lambda: "waiting for workers" in read_status(driver.run).detail)
            assert read_status(driver.run).durable_step == 5
            cloud.deadline = None
            for node in noticed:
                stage.remove_node(node)
            stage.add_node()
            stage.add_node()
            assert finish(driver) == undisturbed
        finally:
            driver.kill()
            # A drain cannot be called off, and the next test would wait for these nodes.
            for node in (node for node in noticed if node in stage.nodes):
                stage.remove_node(node)
    assert attempts(driver) == [("start", 2, 0), ("preempted", 2, 5)]
    await_no_survivor(warm)


def test_a_driver_that_wakes_up_after_a_takeover_fails_and_harms_nothing(stage, cast, tmp_path, undisturbed):
    config = cast(cluster={"max_workers": 1}).config
    old, new = (DriverProcess(config, tmp_path / name, stage.cluster.environment) for name in ("old", "new"))
    try:
        old.gate().close(7)
        stage.hold(old.start(), 7)
        old.signal(signal.SIGSTOP)
        new.gate().close(14)
        stage.hold(new.start(warm=True), 14)
        old.gate().open()
        old.signal(signal.SIGCONT)
        assert old.wait() == 1
        assert "another driver has taken" in old.last_words()
        assert finish(new) == undisturbed
    finally:
        old.kill()
        new.kill()
    assert all(one.name.endswith("2") for one in Catalog(new.run).kept())


@pytest.mark.long
def test_a_second_ctrl_c_stops_at_once_and_loses_nothing_committed(stage, cast, undisturbed):
    driver = cast().start(warm=True)
    driver.gate("save.begin").close(6)
    held = stage.hold(driver, 6)
    driver.signal(signal.SIGINT)
    driver.until(driver.gate("save.begin").held)
    driver.signal(signal.SIGINT)
    assert driver.wait() == 3
    eventually(lambda: not any(psutil.pid_exists(one.pid) for one in held))
    assert read_status(driver.run).durable_step == 4
    driver.gate("save.begin").open()
    assert finish(driver.start(warm=True)) == undisturbed


def test_after_the_head_is_lost_the_same_command_goes_on_with_a_new_cluster(
    stage, cast, tmp_path, undisturbed
):
    driver = cast()
    # A driver that outlives its head waits this long for it, by default a minute.
    patience = {"RAY_gcs_rpc_server_reconnect_timeout_s": "5"}
    with contextlib.closing(Stage(tmp_path, 1, env=patience)) as doomed:
        first = doomed.driver(driver.config)
        first.gate().close(10)
        doomed.hold(first.start(warm=True), 10)
        first.until(lambda: Catalog(first.run).latest().step == 8)
        doomed.cluster.head.kill()
        assert first.wait() == 1
    assert finish(driver.start(warm=True)) == undisturbed
    assert attempts(driver) == [("start", 1, 0), ("driver_lost", 2, 8)]
