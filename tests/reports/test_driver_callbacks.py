"""What a callback in the driver is shown, from the records of a run with no model."""

import sys
from contextlib import closing

import pytest

from elastic import DriverCallback
from elastic.reports.tracking.callbacks import DriverCallbacks
from elastic.runs.events import Amended, Rewound
from tests.support.callbacks import Watches
from tests.support.configs import minimal_config
from tests.support.records import attempt, held_run, record_steps
from tests.support.staging import eventually


@pytest.fixture
def held(tmp_path):
    with held_run(minimal_config(storage=str(tmp_path))) as run_and_generation:
        yield run_and_generation


@pytest.mark.parametrize(
    ("undoing", "reason"),
    [
        (Rewound(attempt=2, step=3), "rollback"),
        (Amended(attempt=2, step=3, course=[], undoes_steps=True), "amend"),
    ],
)
def test_a_replayed_step_is_shown_once_and_whole_and_a_changed_one_again(held, undoing, reason):
    (run, generation), seen = held, Watches()
    with closing(DriverCallbacks([seen], pytest.fail)) as callbacks:
        callbacks.start(run)
        with attempt(run, generation, 0) as recorder:
            record_steps(recorder, [1, 2, 3])
            eventually(lambda: len(seen.rows) == 2)
            recorder.step({"step": 3, "eval_loss": 2.5})
            record_steps(recorder, [4])
        eventually(lambda: len(seen.rows) == 3)
        with attempt(run, generation, 1, workers=3) as recorder:
            record_steps(recorder, range(2, 7))
        eventually(lambda: len(seen.rows) == 5)
        run.append(undoing, generation)
        with attempt(run, generation, 3, reason) as recorder:
            record_steps(recorder, [4, 5], loss=1.0)
    shown = [(row["step"], row["loss"]) for row in seen.rows]
    assert shown == [(1, 2), (2, 2), (3, 2), (4, 2), (5, 2), (4, 1), (5, 1)]
    assert seen.rows[2]["eval_loss"] == 2.5
    assert seen.attempts == [("start", 2), ("worker_lost", 3), (reason, 2)]


def test_a_callback_that_raises_warns_once_and_holds_up_no_other(held):
    class Pager(DriverCallback):
        def on_row(self, row):
            raise ConnectionError("no pager")

    (run, generation), seen, warnings = held, Watches(), []
    with closing(DriverCallbacks([Pager(), seen], warnings.append)) as callbacks:
        callbacks.start(run)
        with attempt(run, generation, 0) as recorder:
            record_steps(recorder, [1, 2, 3])
    assert warnings == ["Pager.on_row raised ConnectionError('no pager'); the run goes on"]
    assert len(seen.rows) == 3 and callbacks.stop_cause() is None


def test_a_callback_that_exits_stops_the_run_and_then_its_caller(held):
    class Exits(DriverCallback):
        def on_row(self, row):
            sys.exit(3)

    (run, generation), callbacks = held, DriverCallbacks([Exits()], pytest.fail)
    callbacks.start(run)
    with attempt(run, generation, 0) as recorder:
        record_steps(recorder, [1, 2])
    assert eventually(callbacks.stop_cause) == "Exits: it exited"
    with pytest.raises(SystemExit, match="3"):
        callbacks.close()
