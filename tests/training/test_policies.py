"""The loop's decisions that are pure functions: the guard, the cadence and the loss scale."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic.config.load import load_config
from elastic.config.training import GuardConfig
from elastic.runs.events import AttemptBegan, Restored
from elastic.runs.history import History, JournalEntry
from elastic.training.optim.loss_scaler import LossScaler
from elastic.training.policy.cadence import Cadence, save_interval
from elastic.training.policy.guard import Guard, GuardHistory

GUARD = GuardConfig(max_rollbacks=1)


def first_divergence(losses, sources=None, restarts=False):
    guard = Guard(GUARD, GuardHistory())
    for step, loss in enumerate(losses, 1):
        if restarts:
            guard = Guard(GUARD, GuardHistory.model_validate_json(guard.history.model_dump_json()))
        if found := guard.observe(step, loss, True, sources[step - 1] if sources else None):
            return found
    return None


def test_a_sustained_spike_is_a_divergence_and_a_short_one_is_not():
    assert first_divergence([2.0] * 20 + [9.0] * 3).steps == range(20, 24)
    assert first_divergence([2.0] * 20 + [9.0, 9.0, 2.0] * 5) is None


@given(st.lists(st.sampled_from([2.0, 2.1, 2.2, 2.3, 9.0]), max_size=80))
def test_a_guard_restored_at_every_step_decides_alike(losses):
    assert first_divergence(losses, restarts=True) == first_divergence(losses)


@pytest.mark.parametrize("floor", [0.001, 2.0])
def test_a_noisy_falling_loss_never_trips_the_guard(floor):
    noise = random.Random(0)
    assert not first_divergence(
        [(floor + 8 / step**0.7) * noise.lognormvariate(0, 0.2) for step in range(1, 9000)]
    )


def test_a_few_steps_from_a_harder_data_set_are_no_spike():
    sources = ([0] * 30 + [1] * 4) * 5
    assert not first_divergence([1.0 + 4 * source for source in sources], sources)


def config(**changes):
    base = {"name": "x", "model": {"name": "m"}, "data": {"train": ["t"]}, "train": {"steps": 9}}
    return load_config(base | changes)


def cadence(every):
    return Cadence(config(checkpoint={"every": every}), lambda step: step == 7, History([]), now=1000)


def test_restarts_from_memory_neither_put_off_a_timed_save_nor_make_saves_more_frequent():
    def after_ten_crashes(saved_step):
        events = []
        for attempt in range(1, 11):
            events.append(AttemptBegan(attempt=attempt, workers=1, reason="worker_lost", time=1000))
            events.append(
                Restored(attempt=attempt, step=5, checkpoint="c", workers=[], saved_step=saved_step)
            )
        history = History(JournalEntry(generation=1, event=event) for event in events)
        restarted = Cadence(config(), lambda step: False, history, now=1030)
        restarted.set_clock(first.clock())
        return next(now for now in range(1000, 2000) if restarted.time_to_save(now))

    first = cadence("auto")
    first.save_cost(2)
    undisturbed = next(now for now in range(1000, 2000) if first.time_to_save(now))
    assert after_ten_crashes(saved_step=None) < after_ten_crashes(saved_step=4) == undisturbed


def test_saves_fall_on_steps_on_epochs_or_on_the_clock():
    assert [step for step in range(1, 10) if cadence(4).saves(step)] == [4, 8]
    assert [step for step in range(1, 10) if cadence("epoch").saves(step)] == [7]
    assert not cadence(4).time_to_save(1e9)
    timed = cadence("10m")
    assert [timed.time_to_save(now) for now in (1599, 1600)] == [False, True]
    timed.save_began(1700)
    assert [timed.time_to_save(now) for now in (2299, 2300)] == [False, True]


def test_auto_saves_less_often_when_saves_cost_more_and_more_often_when_workers_fail():
    assert save_interval(cost=2, seconds_run=3000, failures=0) == 120
    assert save_interval(cost=8, seconds_run=3000, failures=0) == 240
    assert save_interval(cost=2, seconds_run=3000, failures=3) == 60
    assert save_interval(cost=60, seconds_run=3e6, failures=0) == 1800
    auto = cadence("auto")
    auto.save_cost(2)
    assert [auto.time_to_save(now) for now in (1040, 1060)] == [False, True]


def test_auto_does_not_keep_storage_busy_with_saves_that_cost_training_nothing():
    auto = cadence("auto")
    auto.save_cost(0.01, write=100)
    assert [auto.time_to_save(now) for now in (1299, 1300)] == [False, True]


@given(st.lists(st.booleans(), max_size=40))
def test_a_loss_scale_restored_at_every_step_moves_alike(overflows):
    fp16 = config(train={"steps": 9, "precision": "fp16"}, deepspeed={"fp16": {"loss_scale_window": 3}})
    steady, restored = LossScaler(fp16), LossScaler(fp16)
    for overflow in overflows:
        state, restored = restored.state(), LossScaler(fp16)
        restored.restore(state)
        steady.observe(overflow)
        restored.observe(overflow)
        assert restored.scale == steady.scale >= 1
