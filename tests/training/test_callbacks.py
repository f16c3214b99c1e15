"""Callbacks in the workers: what they are shown, what they may ask, and what a restart does to them."""

from itertools import accumulate

import pytest
import torch

from elastic import Catalog, ConfigError, Fault, WorkerLostError, extend_run, train_locally
from elastic.ranks import Ranks
from elastic.runs.progress import read_progress
from elastic.training.callbacks import CallbackRunner, Control
from elastic.training.run_state import RunState
from tests.support.callbacks import Asks, Diary, Keeps
from tests.support.runs import column, run_of, tiny_config


def test_a_callbacks_state_and_logs_go_through_a_kill_and_a_resize_with_each_step_counted_once(tmp_path):
    config, diary = tiny_config(tmp_path, train={"steps": 6}, checkpoint={"every": 3}), Diary(tmp_path)
    with pytest.raises(WorkerLostError):
        train_locally(config, 2, [Fault("kill", 6, "save.begin")], callbacks=[diary])
    before = len(diary.entries())
    train_locally(config, 1, callbacks=[diary])

    logged = column(config, "logged")
    assert [one["loss/sum"] for one in logged] == [*accumulate(column(config, "loss"))]
    assert logged[3]["gap"] == column(config, "eval_loss")[3] - column(config, "loss")[3]
    assert diary.entries()[before:] == [
        ("start", 4, 1, float("inf")),
        *[(hook, step) for step in (5, 6) for hook in ("begin", "step")],
        ("evaluate", 6),
        ("save", 6),
        ("end", "finished", 6),
    ]
    assert ("step", 5) in diary.entries()[:before], "a replayed step is shown again"
    assert not diary.entries(rank=1)


def test_all_ranks_heed_one_ranks_requests_at_that_step_and_a_stop_outlives_a_kill(tmp_path):
    config = tiny_config(tmp_path, eval={"every": 100}, checkpoint={"every": 100, "keep_last": 9})
    callbacks = [Asks(1, evaluate=2, save=3, stop=5)]
    with pytest.raises(WorkerLostError):
        train_locally(config, 2, [Fault("kill", 5, "save.committed")], callbacks=callbacks)
    outcome = train_locally(config, 1, callbacks=callbacks)
    assert (outcome.kind, outcome.step, outcome.detail) == ("finished", 5, "stopped by Asks: enough")
    assert [loss is not None for loss in column(config, "eval_loss")] == [False, True, False, False, False]
    assert [one.step for one in Catalog(run_of(config)).kept()] == [2, 3, 5]

    extend_run(run_of(config), 13, rewarm=1)
    assert train_locally(config, 1, [Fault("pause", 6)], callbacks=callbacks).step == 6


def test_a_run_that_goes_on_without_a_callback_says_so_and_keeps_its_state(tmp_path):
    config = tiny_config(tmp_path, train={"steps": 2})
    train_locally(config, 1, [Fault("pause", 1)], callbacks=[Keeps([1]), Keeps({"a": 2})])
    train_locally(config, 1, callbacks=[Keeps([1])])
    assert any("callback Keeps#2" in one.text for one in read_progress(run_of(config), 2).notices)
    stored = Catalog(run_of(config)).latest().manifest.run_state["callbacks"]
    assert stored == {"states": {"Keeps": "[1]", "Keeps#2": '{"a": 2}'}}


def test_with_no_callback_a_step_takes_no_collective_and_nothing_is_stored():
    class Forbidden(Ranks):
        def tally(self, parts):
            raise AssertionError("a collective")

    run_state = RunState({})
    runner = CallbackRunner([], run_state, Forbidden(), None)
    runner.begin_step(1)
    runner.record({"step": 1})
    runner.after_step()
    runner.after_evaluation()
    assert run_state.dump() == {}


@pytest.mark.parametrize(
    ("state", "cause"), [({"a": torch.ones(1)}, "Tensor"), ([{"a": {3: 1}}], "key 3"), ({1, 2}, "set")]
)
def test_a_state_that_would_not_come_back_is_refused_before_the_first_step(state, cause):
    with pytest.raises(ConfigError, match=f"callback Keeps is not JSON.*{cause}"):
        CallbackRunner([Keeps(state)], RunState({}), Ranks(), None).start(None)


def test_what_is_logged_is_json_or_a_tensor_of_one_number():
    control = Control()
    control.log({"a/b": torch.tensor(0.5)}, c=["x"])
    assert control.logged == {"a/b": 0.5, "c": ["x"]}
    with pytest.raises(ConfigError, match=r"logged is not JSON.*Tensor"):
        control.log(c=torch.ones(2))
