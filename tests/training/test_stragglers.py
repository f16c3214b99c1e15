"""Naming a rank that stays slow, and no other."""

import numpy as np
import pytest

from elastic.cli.status import describe
from elastic.reports.page import render_report
from elastic.reports.status import read_status
from elastic.runs.progress import read_progress
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from elastic.training.policy.stragglers import STEPS_TO_NAME, StragglerWatch
from tests.support.runs import column, run_of, tiny_config

EVEN = np.full(3, 100.0)


def watched(seconds, tokens=None):
    watch = StragglerWatch([str(rank) for rank in range(len(seconds[0]))])
    for step, one in enumerate(seconds, 1):
        watch.observe(step, np.array(one, dtype=float), EVEN if tokens is None else tokens[step - 1])
    return watch


def test_a_rank_is_named_once_it_has_stayed_slow_and_the_wait_is_counted_from_the_first_slow_step():
    calm, slow = [[1, 1, 1]] * 5, [[1, 3, 1]]
    assert not watched(calm + slow * (STEPS_TO_NAME - 1)).stragglers
    watch = watched(calm + slow * 20)
    assert watch.slowdowns == {1: 3}
    assert (watch.stragglers[1].since_step, watch.stragglers[1].seconds_lost) == (6, 40)


def test_a_rank_that_recovers_is_no_longer_slow_and_its_cost_stays():
    watch = watched([[1, 3, 1]] * 20 + [[1, 1, 1]] * 10)
    assert (watch.slowdowns, watch.stragglers[1].until_step, watch.stragglers[1].seconds_lost) == ({}, 27, 40)


def test_two_slow_ranks_cost_one_wait():
    watch = watched([[1, 3, 1, 2, 1]] * 20, [np.ones(5)] * 20)
    assert watch.slowdowns == {1: 3, 3: 2}
    assert sum(one.seconds_lost for one in watch.stragglers.values()) == 40


def test_bad_moments_and_a_slowdown_of_everyone_name_nobody():
    assert not watched(([[1, 9, 1]] * 6 + [[1, 1, 1]] * 3) * 50).stragglers
    assert not watched([[1, 1, 1]] * 30 + [[4, 4, 4]] * 30).stragglers


@pytest.mark.parametrize("sorted_by_length", [False, True])
@pytest.mark.parametrize("power", [0, 1, 2])
def test_uneven_data_names_nobody_whether_its_cost_is_fixed_linear_or_quadratic(power, sorted_by_length):
    rng = np.random.default_rng(0)
    tokens = rng.lognormal(6, 1, size=(1000, 8)).round() + 1
    tokens = np.sort(tokens) if sorted_by_length else tokens
    assert not watched((tokens / 400) ** power * rng.uniform(0.9, 1.1, tokens.shape), tokens).stragglers


def test_a_slow_rank_shows_through_uneven_data():
    tokens = np.random.default_rng(0).uniform(300, 500, size=(30, 3))
    assert watched(tokens / 400 * [1, 1, 3], tokens).slowdowns == {2: pytest.approx(3)}


@pytest.mark.parametrize(
    ("stage", "exact"),
    [
        (2, False),
        (3, True),
        *(
            pytest.param(*one, marks=pytest.mark.long)
            for one in [(0, False), (1, False), (2, True), (3, False)]
        ),
    ],
)
def test_the_slow_worker_is_named_and_not_the_one_that_waits_for_it(tmp_path, stage, exact):
    # Small buckets put collectives in the middle of the backward pass.
    zero = {"zero_optimization": {"reduce_bucket_size": 500}}
    train = {"steps": 26, "global_batch": 4, "exact": exact}
    config = tiny_config(tmp_path, "run", stage, train=train, deepspeed=zero, checkpoint={"every": 100})
    train_locally(config, 2, [Fault("slow_worker", 3, rank=1, slowdown=20)])
    status = read_status(run := run_of(config))
    [straggler] = status.stragglers
    assert straggler.rank == 1 and status.attempts[0].stragglers == [straggler]
    assert status.time.lost == pytest.approx(straggler.seconds_lost) and status.time.lost >= 1
    assert all(len(one) == 2 for one in column(config, "seconds_per_token"))
    assert any("rank 1 on node local is slow" in one.text for one in read_progress(run).notices)
    assert "slow rank" in describe(status) and "Slow ranks" in render_report(run)
