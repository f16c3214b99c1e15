"""The divergence guard, on real runs with poisoned batches."""

import math

import pytest

from elastic import amend_run, fork_run
from elastic.checkpoint.catalog import Catalog
from elastic.config.load import load_config
from elastic.errors import DivergedError
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from elastic.training.setup.job import prepare
from elastic.training.step.feed import Feed
from tests.support.runs import (
    column,
    merged,
    run_of,
    start_steps,
    tiny_config,
    train_until_killed,
    trajectory,
)

POISONED = "tests.support.tasks:Poisoned"


def poisoned(folder, name, stage=2, spike=(), nan=(), **changes):
    """`spike` and `nan` are steps, whose last sample is poisoned."""
    config = tiny_config(folder, name, stage, task={"type": POISONED}, **changes)
    job = prepare(load_config(config))
    plan = Feed(job.data, job.task()).plan
    assert plan.steps_per_epoch > job.steps
    config["task"] |= {
        kind: [plan.step(s)[-1].index for s in steps] for kind, steps in [("spike", spike), ("nan", nan)]
    }
    return config


def spiking(folder, name, **changes):
    # With an epsilon this large Adam is as plain descent is, and with no clipping one batch can wreck a run.
    optimizer = {"lr": 0.5, "eps": 1.0, "betas": [0.0, 0.99999], "bias_correction": False, "clip": 0}
    base = {"train": {"steps": 22}, "optimizer": optimizer, "guard": {"max_rollbacks": 1, "window": 8}}
    return poisoned(folder, name, **merged(base | {"spike": [15]}, changes))


@pytest.mark.parametrize(("stage", "exact"), [(0, False), (2, False), (3, False), (2, True)])
def test_a_nan_gradient_on_one_rank_reaches_no_weight(tmp_path, stage, exact):
    config = poisoned(tmp_path, "run", stage, nan=[3], train={"steps": 5, "exact": exact}, eval={"every": 1})
    train_locally(config, 2)
    assert column(config, "skipped") == [None, None, True, None, None]
    scores = column(config, "eval_loss")
    assert scores[1] == scores[2] > scores[3] > scores[4]
    assert Catalog(run_of(config)).latest().manifest.optimizer["updates"] == 4


def test_a_poisoned_batch_is_rolled_back_and_skipped_alike_with_or_without_kills(tmp_path):
    steady, killed = spiking(tmp_path, "steady"), spiking(tmp_path, "killed")
    outcome = train_locally(steady, 2)
    assert (outcome.kind, outcome.step) == ("rolled_back", 14)
    assert train_locally(steady, 2).kind == "finished"
    assert run_of(steady).history().skipped_steps == {15, 16, 17, 18}
    losses = column(steady, "loss")
    assert losses[14:18] == [None] * 4
    assert max(losses[18:]) < losses[0] - 1

    train_until_killed(killed, 2, Fault("kill", 16, "save.committed"))
    train_until_killed(killed, 2, Fault("kill", 18, "rollback.decided"))
    train_until_killed(killed, 2, Fault("kill", 18, "rollback.recorded"))
    train_until_killed(killed, 2, Fault("kill", 16, "save.committed"))
    train_locally(killed, 2)
    assert start_steps(killed) == [0, 16, 16, 14, 16]
    assert trajectory(killed) == trajectory(steady)
    assert len(Catalog(run_of(killed)).survey().rewound) == 1


def test_a_rollback_past_an_amendment_meets_it_again_and_a_fork_skips_the_same_batches(tmp_path):
    config = spiking(tmp_path, "run", checkpoint={"keep_every": 14})
    train_locally(config, faults=[Fault("pause", 16)])
    amend_run(run_of(config), ["optimizer.lr=0.25", "schedule.type=constant"])
    assert [train_locally(config).step for _ in range(2)] == [14, 22]
    rates = column(config, "lr")
    assert rates[16:] == [0.25] * 6 and rates[15] != 0.25

    twin = merged(config, {"name": fork_run(run_of(config), "twin", checkpoint=14).run.folder.name})
    assert train_locally(twin).step == 22
    assert trajectory(twin)["digest"] == trajectory(config)["digest"]


def test_the_checkpoint_to_roll_back_to_outlives_keep_last_and_rollbacks_are_bounded(tmp_path):
    checkpoint = {"every": 1, "keep_last": 1, "keep_best": 0}
    config = spiking(tmp_path, "run", spike=[12, 19], checkpoint=checkpoint)
    assert train_locally(config).step == 11
    with pytest.raises(DivergedError, match=r"steps 19 to 22.*allows no more rollback"):
        train_locally(config)


def test_repeated_skips_fail_the_run_or_are_rolled_back(tmp_path):
    checkpoint = {"every": 1, "keep_last": 2, "keep_best": 0}
    config = poisoned(tmp_path, "run", nan=[6, 7, 8], guard={"max_skips": 3}, checkpoint=checkpoint)
    with pytest.raises(DivergedError, match="3 updates in a row"):
        train_locally(config)
    assert Catalog(run_of(config)).kept()[0].step == 4, "one from before the skips is left to rewind to"

    guard = {"max_skips": 3, "max_rollbacks": 1}
    config = poisoned(tmp_path, "early", nan=[2, 3, 4], guard=guard, checkpoint=checkpoint)
    assert [train_locally(config).step for _ in range(2)] == [0, 12]


def test_a_non_finite_state_is_never_committed(tmp_path):
    config = tiny_config(tmp_path, optimizer={"lr": 1e30, "weight_decay": 1e30}, checkpoint={"every": 1})
    with pytest.raises(DivergedError, match="not finite"):
        train_locally(config, 2)
    assert [checkpoint.step for checkpoint in Catalog(run_of(config)).kept()] == [1]


def test_a_healthy_run_never_trips_the_guard(tmp_path):
    train = {"steps": 200, "global_batch": 2}
    config = tiny_config(
        tmp_path, train=train, guard={"max_rollbacks": 1}, checkpoint={"every": 100}, eval={"every": 100}
    )
    assert train_locally(config).kind == "finished"
    assert all(map(math.isfinite, column(config, "loss")))
