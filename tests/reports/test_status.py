"""A run's state and its costs, from a journal and progress with known times."""

import re

import pytest

from elastic.cli.status import describe
from elastic.errors import StorageError
from elastic.reports.page import render_report
from elastic.reports.status import read_status
from elastic.reports.tracking.rows import scalars
from elastic.runs.events import AttemptBegan, AttemptEnded, Extended, Restored, Rewound, RunEnded, Worker
from elastic.runs.lease import Lease
from elastic.runs.metrics import read_metrics
from elastic.runs.progress import Copying, Progress, set_waiting, write_progress
from elastic.runs.run import Run, RunRecord
from tests.support import records
from tests.support.configs import minimal_config
from tests.support.records import held_run, record_steps

WORKERS = [Worker(rank=0, pid=7, node_id="a")]


@pytest.fixture
def run(tmp_path) -> Run:
    run = Run(tmp_path / "demo")
    run.create(RunRecord(config={}, steps=30, steps_per_epoch=10, data={}))
    return run


def attempt(run, lease, number, began, steps: range, reason="worker_lost", **seconds) -> None:
    """It takes 10 seconds to start, and 2 for each step."""
    start = steps.start - 1
    run.append(AttemptBegan(attempt=number, workers=1, reason=reason, time=began), lease.generation)
    restored = Restored(attempt=number, step=start, checkpoint=None, workers=WORKERS, time=began + 10)
    run.append(restored, lease.generation)
    end = began + 10 + 2 * len(steps) + sum(seconds.values())
    times = {
        "step_seconds": 2 * len(steps),
        "training_began": began + 10,
        "last_step_ended": end,
        "time": end,
    }
    write_progress(
        run, Progress(attempt=number, start_step=start, step=steps[-1], total=30, **times, **seconds)
    )


def test_every_second_is_accounted_for_and_each_restart_has_its_cost(run):
    with Lease.acquire(run) as lease:
        attempt(run, lease, 1, 1000, range(1, 14), "start", eval_seconds=3, save_seconds=1)  # until 1040
        run.append(AttemptEnded(attempt=1, detail="rank 0 died", time=1042), lease.generation)
        attempt(run, lease, 2, 1045, range(11, 21))  # until 1075
        run.append(RunEnded(state="stopped", step=20, time=1077), lease.generation)
    with Lease.acquire(run) as lease:
        attempt(run, lease, 3, 90_000, range(21, 31), "resume")
        run.append(RunEnded(state="finished", step=30, time=90_030), lease.generation)

    status = read_status(run)
    assert (status.state, status.step, status.workers) == ("finished", 30, [])
    costs = [(one.start_step, one.steps_lost, one.seconds_lost) for one in status.attempts]
    assert costs == [(0, 0, 0), (10, 3, 15 + 6), (20, 0, 10)]
    spent = {
        "training": 60,
        "evaluating": 3,
        "saving": 1,
        "lost": 6,
        "starting": 10,
        "recovering": 25,
        "other": 2,
    }
    assert status.time.model_dump() == spent
    assert status.goodput == 60 / (77 + 30)


def test_a_recovery_that_is_killed_costs_no_step_if_the_next_goes_on_from_memory(run):
    with Lease.acquire(run) as lease:
        attempt(run, lease, 1, 1000, range(1, 14), "start")
        for number in (2, 3):
            run.append(AttemptBegan(attempt=number, workers=1, reason="worker_lost"), lease.generation)
        run.append(Restored(attempt=3, step=13, checkpoint=None, workers=[], saved_step=0), lease.generation)
        copying = Copying(every=None, detail="node a is full")
        write_progress(run, Progress(attempt=3, start_step=13, step=14, total=30, copying=copying))
        status = read_status(run)
    costs = [(one.restored_from, one.steps_lost) for one in status.attempts]
    assert costs == [(None, 0), (None, 0), ("memory", 0)]
    assert "none in memory (node a is full)" in describe(status)


def test_a_run_is_running_only_while_its_driver_holds_it(run):
    with Lease.acquire(run) as lease:
        attempt(run, lease, 1, 1000, range(1, 6), "start")
        status = read_status(run)
        assert (status.state, status.step, status.workers) == ("running", 5, WORKERS)

        run.append(AttemptEnded(attempt=1), lease.generation)
        set_waiting(run, "waiting for workers")
        status = read_status(run)
        assert (status.state, status.detail, status.workers) == ("running", "waiting for workers", [])

    assert (read_status(run).state, read_status(run).driver) == ("failed", None)
    with Lease.acquire(run):
        assert (read_status(run).state, read_status(run).detail) == ("running", "")


def test_an_end_shows_before_its_driver_lets_go_and_until_the_next_takes_over(run):
    with Lease.acquire(run) as lease:
        run.append(RunEnded(state="stopped", step=0, detail="Ctrl-C"), lease.generation)
        assert (read_status(run).state, read_status(run).detail) == ("stopped", "Ctrl-C")
    with Lease.acquire(run):
        assert read_status(run).state == "running"


@pytest.mark.parametrize(
    ("amendment", "step", "total"),
    [(Extended(at_step=30, steps=50, rewarm=0), 30, 50), (Rewound(attempt=1, step=10), 10, 30)],
)
def test_a_finished_run_that_is_amended_is_stopped(run, amendment, step, total):
    with Lease.acquire(run) as lease:
        attempt(run, lease, 1, 1000, range(1, 31), "start")
        run.append(RunEnded(state="finished", step=30), lease.generation)
    with Lease.acquire(run) as lease:
        run.append(amendment, lease.generation)
    status = read_status(run)
    assert (status.state, status.step, status.total_steps) == ("stopped", step, total)


def test_an_outage_is_an_error_and_not_a_state(s3, monkeypatch):
    monkeypatch.setenv("ELASTIC_STORAGE_PATIENCE", "0")
    run = Run(s3.location)
    run.create(RunRecord(config={}, steps=30, steps_per_epoch=10, data={}))
    s3.proxy.rule = lambda request: 503 if "checkpoints" in request.path else None
    with pytest.raises(StorageError):
        read_status(run)


def test_mfu_and_peak_memory_reach_the_status_the_trackers_and_the_report(tmp_path):
    with held_run(minimal_config(f"storage={tmp_path}")) as (run, generation):
        with records.attempt(run, generation, 0) as recorder:
            record_steps(recorder, [1], mfu=0.1, seconds=3, peak_memory_bytes=2 * 10**9)
            record_steps(recorder, [2], mfu=0.5, seconds=1, peak_memory_bytes=3 * 10**9)
        assert re.search(r"MFU +50.0%\n +peak memory +3 GB", describe(read_status(run)))
    assert scalars(read_metrics(run)[1]).items() >= {"run/mfu": 0.5, "run/peak_memory_bytes": 3e9}.items()
    assert {"20.0%", "3 GB"} <= set(re.findall("<dd>(.*?)</dd>", render_report(run)))
