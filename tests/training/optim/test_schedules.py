import math
from itertools import pairwise
from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from elastic.config.optimization import ScheduleConfig
from elastic.errors import ConfigError
from elastic.runs.events import Extended
from elastic.training.optim.schedules import Schedule
from tests.support.configs import minimal_config

TYPES = get_args(ScheduleConfig.model_fields["type"].annotation)
PEAK = 0.02


def rates(steps, extensions=(), lr=PEAK, **schedule):
    built = Schedule(
        minimal_config(schedule=schedule, optimizer={"lr": lr}), steps, [one.amendment for one in extensions]
    )
    return [built.rate(step) for step in range(1, (extensions[-1].steps if extensions else steps) + 1)]


def optimizer():
    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=PEAK)


@pytest.mark.parametrize("warmup", [1, 2, 13])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_min_lr": 1e-3, "warmup_max_lr": 0.05, "warmup_type": "linear"}),
        ("WarmupDecayLR", {"total_num_steps": 100}),
        ("WarmupDecayLR", {"total_num_steps": 100, "warmup_min_lr": 1e-3, "warmup_max_lr": 0.05}),
        ("WarmupDecayLR", {"total_num_steps": 100, "warmup_max_lr": 0.05, "warmup_type": "linear"}),
        ("WarmupCosineLR", {"total_num_steps": 100}),
        ("WarmupCosineLR", {"total_num_steps": 100, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}),
    ],
)
def test_a_deepspeed_scheduler_gives_the_rates_of_deepspeeds_own_class(kind, params, warmup):
    from deepspeed.runtime import lr_schedules

    params = {**params, "warmup_num_steps": warmup}
    file = {
        "optimizer": {"type": "AdamW", "params": {"lr": PEAK}},
        "scheduler": {"type": kind, "params": params},
    }
    ours = Schedule(minimal_config(deepspeed=file), 100)
    theirs = getattr(lr_schedules, kind)(optimizer(), **params)
    for step in range(1, 101):
        theirs.step(step - 1)
        assert ours.rate(step) == pytest.approx(theirs.get_last_lr()[0], rel=1e-12, abs=1e-18)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("inverse_sqrt", {}),
        ("polynomial", {"lr_end": 1e-4}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("warmup_stable_decay", {"num_decay_steps": 30, "decay_type": "linear", "min_lr_ratio": 0.1}),
    ],
)
def test_a_schedule_converted_from_trainer_gives_the_rates_of_transformers(name, options):
    from transformers import get_scheduler

    from elastic.config.from_trainer import Conversion

    arguments = {"lr_scheduler_type": name, "lr_scheduler_kwargs": options, "warmup_steps": 10}
    conversion = Conversion({**arguments, "learning_rate": PEAK})
    theirs = get_scheduler(name, optimizer(), 10, 100, dict(options))
    expected = [PEAK * theirs.lr_lambdas[0](done) for done in range(100)]
    assert rates(100, **conversion.config["schedule"]) == pytest.approx(expected, rel=1e-12)
    assert not conversion.unmapped


def test_the_t5_cosine_warms_up_from_half_the_peak_and_ends_at_its_floor():
    total, warmup, floor = 65_536, 10_000, 1e-5
    ours = rates(total, type="cosine", warmup=warmup, start_lr=PEAK / 2, final_lr=floor)
    expected = [PEAK / 2 * (1 + t / warmup) for t in range(warmup)]
    expected += [
        floor + (PEAK - floor) * (1 + math.cos(math.pi * t / (total - warmup))) / 2
        for t in range(total - warmup)
    ]
    assert ours[::97] == pytest.approx(expected[::97], rel=1e-12)


def test_the_t5_inverse_square_root_closes_linearly_over_the_last_tenth():
    total = 65_536
    turn = math.ceil(0.9 * total)
    expected = [min(0.01, 1 / math.sqrt(max(t, 1))) for t in range(turn)]
    expected += [(total - t) / (total - turn) / math.sqrt(turn) for t in range(turn, total)]
    assert rates(total, lr=0.01, type="inverse_sqrt")[::97] == pytest.approx(expected[::97], rel=1e-12)


def test_the_bert_schedule_has_a_real_valued_warm_up_and_exponent():
    ours = rates(105, type="warmup_linear_decay_exp", warmup=0.1, decay_rate=0.9, decay_steps=20)
    expected = [PEAK * (t / 10.5 if t < 10.5 else 0.9 ** ((t - 10.5) / 20)) for t in range(105)]
    assert ours == pytest.approx(expected, rel=1e-12)
    assert set(rates(105, type="warmup_linear_decay_exp")) == {PEAK}


def test_a_ratio_is_not_rounded_up_by_floating_point():
    assert rates(100, warmup=0.07) == rates(100, warmup=7)


def test_a_scheduler_written_for_another_length_than_the_epochs_give_is_refused():
    config = minimal_config(
        "train.epochs=2", "deepspeed.scheduler={type: WarmupDecayLR, params: {total_num_steps: 50}}"
    )
    assert Schedule(config, 50).rate(2) > 0
    with pytest.raises(ConfigError, match=r"total_num_steps\) is 50, but train.epochs \(2.0\) comes to 60"):
        Schedule(config, 60)


@given(st.sampled_from(TYPES), st.integers(1, 60), st.integers(0, 80) | st.floats(0.01, 0.99))
def test_a_rate_is_never_negative_nor_above_the_peak(kind, steps, warmup):
    assert all(0 <= rate <= PEAK for rate in rates(steps, type=kind, warmup=warmup))


@given(st.sampled_from(TYPES), st.integers(1, 50), st.integers(20, 200), st.integers(1, 20))
def test_an_extension_keeps_the_past_never_jumps_and_joins_the_longer_schedule(kind, at, more, rewarm):
    shape = {"type": kind, "warmup": 5}
    extended = rates(50, [Extended(at_step=at, steps=50 + more, rewarm=rewarm)], **shape)
    longer = rates(50 + more, **shape)
    joins = at + rewarm
    assert extended[:at] == rates(50, **shape)[:at]
    assert extended[joins - 1 :] == longer[joins - 1 :]
    moves = [after - before for before, after in pairwise(extended[at - 1 : joins])]
    assert moves == pytest.approx([(longer[joins - 1] - extended[at - 1]) / rewarm] * rewarm, abs=1e-15)


@pytest.mark.parametrize("second_at", [30, 55, 100], ids=["after-a-rewind", "while-re-warming", "at-the-end"])
def test_a_second_extension_starts_from_where_the_first_left_the_rate(second_at):
    first = Extended(at_step=50, steps=100, rewarm=10)
    once = rates(50, [first], warmup=0.1)
    twice = rates(50, [first, Extended(at_step=second_at, steps=300, rewarm=20)], warmup=0.1)
    assert twice[:second_at] == once[:second_at]
    assert abs(twice[second_at] - twice[second_at - 1]) <= PEAK / 20
    assert twice[second_at + 19 :] == rates(300, warmup=5)[second_at + 19 :]
