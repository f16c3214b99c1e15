"""A process that leaves an attempt holds nothing of it, and trains on as a new process would."""

import contextlib

import pytest

from elastic.config.load import load_config
from elastic.training.local import train_locally
from elastic.training.setup.job import prepare
from tests.support.regrouping import Regrouping
from tests.support.runs import tiny_config, trajectory

EXACT = {"steps": 8, "global_batch": 6, "exact": True}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def leave(workers):
    held = [worker.leave() for worker in workers]
    assert all(isinstance(one, dict) for one in held), held
    return held


@pytest.mark.parametrize("stage", [3, *(pytest.param(one, marks=pytest.mark.long) for one in (0, 1, 2))])
def test_survivors_and_newcomers_end_on_the_bits_of_an_undisturbed_run(stack, tmp_path, stage):
    reference, config = (tiny_config(tmp_path, name, stage, train=EXACT) for name in ("reference", "run"))
    train_locally(reference, 1)
    run = Regrouping(stack, prepare(load_config(config)), tmp_path)
    first, second, third = (run.newcomer() for _ in range(3))

    # The one that they wait for neither answers nor hangs up, as on a node that is cut off.
    run.begin([first, second, third], stuck=third, at=("step", 3))
    after_one = leave([first, second])
    third.kill()

    # At other ranks, with a save in flight.
    third = run.newcomer()
    run.begin([third, second, first], stuck=third, at=("save.shard_written", 6))
    third.kill()
    after_two = leave([first, second])
    assert [one["files"] for one in after_two] == [one["files"] for one in after_one]
    assert [one["threads"] for one in after_two] == [one["threads"] for one in after_one]

    run.finish([second, run.newcomer()])
    assert trajectory(config) == trajectory(reference)


def test_a_process_whose_training_thread_is_stuck_says_that_it_must_be_replaced(stack, tmp_path):
    run = Regrouping(stack, prepare(load_config(tiny_config(tmp_path))), tmp_path)
    worker = run.newcomer()
    run.begin([worker], stuck=worker, at=("step", 1))
    assert "has not ended" in worker.leave(seconds=0.1)


def test_a_process_in_which_a_task_keeps_the_model_says_that_it_must_be_replaced(stack, tmp_path):
    config = tiny_config(tmp_path, train={"steps": 1}, task={"type": "tests.support.troubled_tasks:Hoarding"})
    run = Regrouping(stack, prepare(load_config(config)), tmp_path)
    worker = run.newcomer()
    run.finish([worker])
    assert "still refers to the last attempt's model" in worker.leave()
