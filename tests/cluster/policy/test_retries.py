from dataclasses import replace

import pytest

from elastic.cluster.policy.retries import Failure, Retries, memory_advice, root_cause
from elastic.config.load import load_config
from elastic.errors import CheckpointError, StorageError, TrainingFailedError

LOST = Failure("lost", "rank 1 died", rank=1)
BUG = Failure(
    "exception", "rank 0 raised KeyError", 0, step=5, origin="KeyError task.py:3", traceback="the trace"
)


def config(*overrides):
    minimal = {"name": "run", "model": {"name": "m"}, "data": {"train": ["t.txt"]}, "train": {"steps": 9}}
    return load_config(minimal, overrides)


@pytest.fixture
def retries():
    return Retries(config(), durable_step=0)


def test_failures_back_off_until_the_budget_is_spent(retries):
    assert [retries.judge(LOST) for _ in range(10)] == [0, 1, 2, 4, 8, 16, 32, 60, 60, 60]
    verdict = retries.judge(LOST)
    assert isinstance(verdict, TrainingFailedError)
    assert "cluster.max_failures is 10" in str(verdict) and "may be out of memory" in str(verdict)


def test_a_new_checkpoint_refills_the_budget_and_an_old_one_does_not(retries):
    for step in range(1, 100):
        retries.note_progress(step)
        assert retries.judge(LOST) == 0
    for step, wait in [(99, 1), (50, 2), (99, 4)]:
        retries.note_progress(step)
        assert retries.judge(LOST) == wait


def test_steps_done_again_after_a_rollback_count_as_progress(retries):
    retries.note_progress(100)
    retries.note_rollback(50)
    retries.judge(LOST)
    retries.note_progress(60)
    assert retries.judge(LOST) == 0


def test_the_same_exception_at_the_same_step_is_not_tried_a_third_time(retries):
    assert [retries.judge(one) for one in (BUG, replace(BUG, step=6), LOST)] == [0, 1, 2]
    verdict = retries.judge(replace(BUG, rank=3))
    assert isinstance(verdict, TrainingFailedError) and str(verdict).endswith("the trace")


def test_a_final_error_is_raised_as_it_is(retries):
    error = CheckpointError("no sound checkpoint")
    assert retries.judge(Failure("final", "", error=error)) is error


def test_storage_gets_a_pause_from_the_first_and_fails_as_storage():
    retries, full = Retries(config("cluster.max_failures=2"), 0), Failure("storage", "no space left")
    assert [retries.judge(full) for _ in range(2)] == [1, 2]
    assert isinstance(retries.judge(full), StorageError)


def test_running_out_of_memory_twice_names_only_settings_that_could_help(retries):
    assert retries.judge(Failure("memory", "out of memory", step=1)) == 0
    assert "zero_optimization.stage" in str(retries.judge(Failure("memory", "out of memory", step=2)))
    advice = memory_advice(
        config("deepspeed.zero_optimization.stage=3", "train.activation_checkpointing=true")
    )
    assert "stage" not in advice and "activation" not in advice and "micro_batch" not in advice


def test_the_rank_that_failed_is_blamed_and_not_those_that_lost_it():
    echo = Failure("peer", "connection closed", rank=0)
    assert root_cause([echo, LOST]) == LOST
    assert root_cause([echo, LOST, BUG]) == BUG


def test_an_outage_of_the_hub_is_waited_out_and_spends_none_of_the_budget(retries):
    waits = [retries.judge(Failure("hub", "the Hub answered 503")) for _ in range(2000)]
    assert waits[:3] == [1, 2, 4] and set(waits[6:]) == {60}
    assert retries.judge(LOST) == 0


def test_steps_kept_in_memory_excuse_lost_machines_but_not_running_out_of_memory(retries):
    out_of_memory = Failure("memory", "rank 0 ran out of memory")
    for step in range(1, 100):
        assert retries.note_recovery(step)
        assert retries.judge(LOST) == 0
    assert not retries.note_recovery(99)
    assert retries.judge(out_of_memory) == 1
    assert retries.note_recovery(200)
    assert isinstance(retries.judge(out_of_memory), TrainingFailedError)
