"""`elastic stop` against a lease held by the test. The cluster's tests stop a real driver."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastic.errors import TrainingFailedError
from elastic.runs.events import RunEnded
from elastic.training.amend import stop_run
from tests.support.cli import elastic, snapshot
from tests.support.configs import minimal_config
from tests.support.records import held_run


@pytest.fixture
def config(tmp_path):
    return minimal_config(f"storage={tmp_path}")


def wait_for_request(run):
    deadline = time.monotonic() + 60
    while not run.stop_requested():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_stop_asks_until_it_is_heard_and_returns_only_once_the_run_has_stopped(config):
    with ThreadPoolExecutor() as pool, held_run(config) as (run, generation):
        stopping = pool.submit(stop_run, run)
        wait_for_request(run)
        run.clear_stop()  # as a driver does that is just starting
        wait_for_request(run)
        assert not stopping.done()
        run.append(RunEnded(state="stopped", step=0), generation)
    assert stopping.result().state == "stopped"
    assert not run.stop_requested()


def test_stop_fails_if_the_driver_goes_without_saving(config):
    with ThreadPoolExecutor() as pool, held_run(config) as (run, _):
        stopping = pool.submit(stop_run, run)
        wait_for_request(run)
    with pytest.raises(TrainingFailedError, match="failed before it could save"):
        stopping.result()


def test_a_timeout_leaves_the_request_standing(config):
    with held_run(config) as (run, _):
        result = elastic("stop", run.location, "--timeout", 0)
        assert result.code == 1 and "the request stands" in result.err
        assert run.stop_requested()


def test_stopping_a_run_that_is_not_running_leaves_no_request_for_the_next_driver(location):
    before = snapshot(location)
    assert elastic("stop", location) == (0, "run is finished, at step 12\n", "")
    assert snapshot(location) == before
