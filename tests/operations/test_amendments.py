"""Amendments and forks, on real runs with no Ray."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from elastic import Catalog, ConfigError, Fault, amend_run, fork_run, read_metrics, train_locally
from elastic.checkpoint.retention import discard
from elastic.checkpoint.shard import shard_file
from elastic.config.load import load_config
from elastic.operations import fork
from elastic.operations.amend import rewind_run
from elastic.operations.batches import read_batch
from elastic.operations.locate import config_of
from elastic.operations.steering import requests
from elastic.operations.steering.memory import lower_micro_batch
from elastic.operations.steering.proposal import propose
from elastic.runs.lease import Lease
from elastic.training.driver import driving
from elastic.training.setup.job import prepare
from tests.support.cli import elastic, snapshot, write_config
from tests.support.records import attempt, record_steps
from tests.support.runs import (
    column,
    merged,
    paragraphs,
    run_of,
    tiny_config,
    train_until_killed,
    trajectory,
)


def copy_of(config, folder):
    shutil.copytree(config["storage"], folder / "runs")
    return config | {"storage": str(folder / "runs")}


def write_set(folder, name, texts):
    (path := Path(folder) / f"{name}.txt").write_text("\n".join(texts) + "\n", encoding="utf-8")
    return path


def mixed(config, other):
    first = f"{{name: first, files: {config['data']['train'][0]}, weight: 1}}"
    return f"data.train=[{first}, {{name: other, files: {other}, weight: 2}}]"


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    """An exact run that has made 4 of its 12 steps."""
    config = tiny_config(
        tmp_path_factory.mktemp("paused"),
        train={"exact": True, "global_batch": 6},
        eval={"every": 2},
        checkpoint={"keep_every": 2},
    )
    assert train_locally(config, faults=[Fault("pause", step=4)]).step == 4
    return config


@pytest.fixture
def config(paused, tmp_path):
    return copy_of(paused, tmp_path)


@pytest.fixture(scope="module")
def steered(paused, tmp_path_factory):
    """Finished, after other data and another batch from step 5, and a decay and other scores from step 9."""
    folder = tmp_path_factory.mktemp("steered")
    config, texts = copy_of(paused, folder), paragraphs(200)
    other, held_out = write_set(folder, "other", texts[120:190]), write_set(folder, "held", texts[190:])
    amend_run(run_of(config), [mixed(config, other), "train.global_batch=9", "train.micro_batch=3"])
    amend_run(run_of(config), ["optimizer.lr=1e-3", "optimizer.betas=[0.8, 0.9]", "schedule.type=wsd"])
    train_locally(config, faults=[Fault("pause", step=8)])
    amend_run(run_of(config), ["train.steps=11", "schedule.decay=3", f"data.eval={held_out}"])
    assert train_locally(config).step == 11
    return config


def test_an_amended_run_is_the_same_run_when_it_is_rewound_killed_and_resized(steered, tmp_path):
    config = copy_of(steered, tmp_path)
    rewind_run(run_of(config), 2)
    train_until_killed(config, 2, Fault("kill", step=6, rank=1))
    train_locally(config)
    assert trajectory(config) == trajectory(steered)


def test_a_fallback_to_before_an_amendment_replays_the_steps_under_their_own_config(steered, tmp_path):
    config = copy_of(steered, tmp_path)
    rewind_run(run_of(config), 8)
    (Catalog(run_of(config)).select(8).folder.local_path / shard_file(0)).write_bytes(b"rot")
    train_locally(config)
    assert trajectory(config) == trajectory(steered)


def test_each_change_acts_from_the_next_step_and_is_marked_there(paused, steered):
    rows = read_metrics(run_of(steered))
    assert [row["loss"] for row in rows[:4]] == column(paused, "loss")
    assert [row["tokens"] for row in rows] == [6 * 32] * 4 + [9 * 32] * 7
    assert [row["lr"] for row in rows[4:]] == pytest.approx([1e-3] * 5 + [2e-3 / 3, 1e-3 / 3])
    marks = {row["step"]: row["amended"] for row in rows if "amended" in row}
    assert marks.keys() == {5, 9} and marks[5]["optimizer.lr"] == 1e-3 and marks[9]["train.steps"] == 11


def test_no_sample_is_repeated_and_the_new_weights_hold(steered):
    batches = [read_batch(run_of(steered), step).samples for step in range(1, 12)]
    seen = Counter(tuple(one.values["input_ids"]) for batch in batches for one in batch)
    assert len(seen) == 4 * 6 + 7 * 9
    assert all(Counter(one.data_set for one in batch) == {"first": 3, "other": 6} for batch in batches[4:])


def test_the_best_of_each_period_stays_and_best_means_the_newest_periods(steered):
    catalog, scores = Catalog(run_of(steered)), dict(enumerate(column(steered, "eval_loss"), 1))
    winners = [min(steps, key=scores.get) for steps in ([2, 4], [6, 8], [10, 11])]
    assert [one.step for one in catalog.kept() if "best" in one.kept_for] == winners
    assert catalog.select("best").step == winners[-1]


def test_status_and_the_report_list_the_amendments(steered, tmp_path):
    location = run_of(steered).location
    first, second = elastic("status", location, "--json").json()["amendments"]
    assert (first["at_step"], first["changes"]["optimizer.lr"]) == (4, {"before": 3e-3, "after": 1e-3})
    assert second["at_step"] == 8 and "train.steps=11" in elastic("status", location).out
    assert elastic("report", location, "--to", tmp_path / "report.html").code == 0
    assert "after step 8: " in (tmp_path / "report.html").read_text()


def test_train_takes_the_first_config_or_the_amended_one_and_prints_the_command_for_any_other(
    config, tmp_path
):
    path = write_config(tmp_path, config)
    assert elastic("amend", path, "optimizer.lr=1e-3", "train.steps=9").code == 0
    assert [elastic("check", path, *more).code for more in ([], ["optimizer.lr=1e-3", "train.steps=9"])] == [
        0,
        0,
    ]
    refusal = elastic("train", path, "optimizer.lr=2e-3")
    assert refusal.code == 2 and "was 0.001, and is now 0.002" in refusal.err
    assert refusal.err.split()[-4:] == ["elastic", "amend", run_of(config).location, "optimizer.lr=0.002"]


def test_a_dry_run_shows_the_effect_and_records_nothing(config):
    location = run_of(config).location
    before = snapshot(location)
    shown = elastic("amend", location, "optimizer.lr=1e-3", "data.seq_len=16", "--dry-run")
    assert "optimizer.lr: 0.003 -> 0.001" in shown.out and "rate after" in shown.out
    assert "will come again" in shown.err and "not compared" in shown.err
    assert snapshot(location) == before


def test_a_running_run_is_judged_at_its_present_step_and_not_at_its_checkpoint(config):
    run = run_of(config)
    with Lease.acquire(run, takes_amendments=True) as lease:
        with attempt(run, lease.generation, 4) as recorder:
            record_steps(recorder, range(5, 8), loss=1)
        assert amend_run(run, ["optimizer.lr=1e-3"], dry_run=True).event.at_step == 7
        assert "has made 7 steps" in elastic("amend", run.location, "train.steps=6").err
    assert amend_run(run, ["train.steps=6"]).event.at_step == 4
    assert column(config, "step") == [1, 2, 3, 4]


def test_amendments_at_one_step_merge_and_may_cancel(config):
    run = run_of(config)
    amend_run(run, ["train.global_batch=8", "optimizer.clip=0.5"])
    assert not amend_run(run, ["train.global_batch=8"]).is_new
    amend_run(run, ["train.global_batch=6"])
    assert [(one.values, one.data) for one in run.history().course] == [({"optimizer.clip": 0.5}, None)]
    amend_run(run, ["optimizer.clip=1"])
    assert run.history().course == []


def test_after_a_rewind_a_new_amendment_overrules_later_ones_only_in_its_own_keys(steered, tmp_path):
    run = run_of(copy_of(steered, tmp_path))
    rewind_run(run, 2)
    amend_run(run, ["optimizer.lr=5e-4", "train.global_batch=12"])
    now, mix, decay = run.history().course
    assert (now.at_step, mix.at_step, decay.at_step, decay.steps) == (2, 4, 8, 11)
    assert {"optimizer.lr", "train.global_batch"}.isdisjoint(mix.changes) and "data.train" in mix.changes
    samples = [one for step in range(1, 12) for one in read_batch(run, step).samples]
    assert len({tuple(one.values["input_ids"]) for one in samples}) == len(samples) == 2 * 6 + 9 * 12


def test_a_length_in_epochs_follows_the_batch(config):
    run = run_of(config)
    samples = run.require_record().steps_per_epoch * 6
    assert amend_run(run, ["train.epochs=1"]).steps == -(-samples // 6)
    assert amend_run(run, ["train.global_batch=12"]).steps == 4 + -(-(samples - 24) // 12)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "no amendment can change seed"),
        ("model.config.n_layer=2", "no amendment can change model.config.n_layer"),
        ("cluster.max_workers=4", "stop the run"),
        ("optimizer.lrr=1", "did you mean"),
        ("train.steps=4", "no step would be left"),
        ("train.micro_batch=4", "must divide"),
        ("data.seq_len=64", "has 32 positions"),
        ("data.train=absent.txt", "absent.txt"),
        ("model.config.attn_implementation=nonesuch", "nonesuch"),
        ("optimizer.groups=[{match: nonesuch, lr: 1}]", "nonesuch"),
        ("optimizer.lr", "is not an override"),
    ],
)
def test_a_mistaken_amendment_is_refused_and_changes_nothing(config, override, message):
    location = run_of(config).location
    before = snapshot(location)
    result = elastic("amend", location, override)
    assert result.code == 2 and message in result.err
    assert snapshot(location) == before


def test_edited_files_are_refused_until_an_amendment_names_them(config, tmp_path):
    run, path = run_of(config), write_set(tmp_path, "new", paragraphs(200)[120:160])
    amend_run(run, [f"data.train={path}"])
    write_set(tmp_path, "new", paragraphs(200)[160:])
    with pytest.raises(ConfigError, match="train has changed"):
        train_locally(config)
    amend_run(run, [f"data.train={path}"])
    assert elastic("check", run.location).code == 0


def test_without_dropout_another_micro_batch_and_kernel_leave_the_curve_as_it_was(tmp_path):
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    config = tiny_config(
        tmp_path,
        model={"config": no_dropout},
        train={"steps": 8, "global_batch": 6},
        checkpoint={"keep_every": 4},
    )
    train_locally(config)
    expected = column(config, "loss")
    rewind_run(run_of(config), 4)
    amend_run(run_of(config), ["train.micro_batch=3", "model.config.attn_implementation=eager"])
    train_locally(config)
    assert column(config, "loss") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.long)])
def test_the_precision_can_change_under_frozen_weights_and_a_loss_scale(tmp_path, stage):
    config = tiny_config(
        tmp_path, stage=stage, model={"freeze": ["transformer.wpe"]}, train={"steps": 6, "global_batch": 4}
    )
    train_locally(config, faults=[Fault("pause", step=2)])
    amend_run(run_of(config), ["train.precision=fp16", "deepspeed.fp16.initial_scale_power=8"])
    train_locally(config, faults=[Fault("pause", step=4)])
    amend_run(run_of(config), ["train.precision=bf16"])
    train_locally(config)
    assert column(config, "loss_scale") == [None, None, 256, 256, None, None]
    losses = column(config, "loss")
    assert losses[-1] < losses[1] and not any(column(config, "skipped"))


def test_the_first_config_does_not_undo_an_amendment_of_a_key_that_had_changed_freely(config):
    train_locally(merged(config, {"checkpoint": {"keep_last": 5}}), faults=[Fault("pause", step=5)])
    amend_run(run_of(config), ["checkpoint.keep_last=7"])
    given = [config, merged(config, {"checkpoint": {"keep_last": 9}})]
    assert [prepare(load_config(one)).config.checkpoint.keep_last for one in given] == [7, 9]


def test_another_sample_length_reduction_and_zero_stage_are_replayed_alike(config):
    changes = [
        "data.seq_len=16",
        "deepspeed.communication_data_type=bf16",
        "deepspeed.zero_optimization.stage=1",
    ]
    amend_run(run_of(config), [*changes, "train.steps=7"])
    train_locally(config)
    expected = trajectory(config)
    assert column(config, "tokens") == [6 * 32] * 4 + [6 * 16] * 3
    rewind_run(run_of(config), 2)
    train_locally(config, faults=[Fault("pause", step=5)])
    train_locally(config)
    assert trajectory(config) == expected


def test_a_run_with_no_checkpoint_is_amended_as_if_it_had_begun_so(tmp_path):
    short = {"train": {"steps": 2, "global_batch": 4}}
    begun, direct = (
        tiny_config(tmp_path, **short),
        tiny_config(tmp_path, "direct", **short, data={"seq_len": 16}),
    )
    with driving(prepare(load_config(begun))):
        pass
    amend_run(run_of(begun), ["data.seq_len=16"])
    assert [train_locally(one).step for one in (begun, direct)] == [2, 2]
    assert trajectory(begun) == trajectory(direct)


def test_a_running_driver_drops_a_request_that_another_amendment_has_overtaken(config):
    run, warnings = run_of(config), []
    stale = propose(run, config_of(run), 4, ["optimizer.clip=0.5"])
    amend_run(run, ["optimizer.lr=1e-3"])
    fresh, run.warn = propose(run, config_of(run), 4, ["optimizer.clip=0.25"]), warnings.append
    with Lease.acquire(run) as lease:
        # The second time, as when a driver is killed before it has removed the request.
        for proposal in (stale, fresh, fresh):
            assert requests.submit(run, proposal) and not requests.submit(run, stale)
            requests.serve(run, lease.generation, 4)
    assert [one.values for one in run.history().course] == [{"optimizer.lr": 1e-3, "optimizer.clip": 0.25}]
    assert len(run.history().revisions) == 2 and len(warnings) == 1


@pytest.mark.parametrize(
    ("changes", "lowered"),
    [
        ({}, 3),
        ({"train": {"micro_batch": 3}}, 2),
        ({"train": {"micro_batch": 1}}, None),
        ({"train": {"exact": True}}, None),
        ({"cluster": {"lower_micro_batch": False}}, None),
        ({"task": {"type": "tests.support.troubled_tasks:InBatch"}}, None),
    ],
)
def test_the_micro_batch_is_lowered_unasked_only_where_that_is_harmless(tmp_path, changes, lowered):
    config = merged(tiny_config(tmp_path, train={"global_batch": 12, "micro_batch": 6}), changes)
    with driving(prepare(load_config(config))) as driver:
        assert lower_micro_batch(driver, 0, "no memory") == bool(lowered)
    expected = [{"train.micro_batch": lowered}] if lowered else []
    assert [one.values for one in run_of(config).history().course] == expected


def test_a_fork_follows_a_parent_that_deletes_the_checkpoint_as_it_is_copied(config, monkeypatch):
    def after_more_training(*arguments):
        monkeypatch.undo()
        pruning = {"checkpoint": {"keep_every": None, "keep_last": 1, "keep_best": 0}}
        train_locally(merged(config, pruning), faults=[Fault("pause", step=7)])
        discard(run_of(config), ["held"])
        fork._make(*arguments)

    monkeypatch.setattr(fork, "_make", after_more_training)
    assert fork_run(run_of(config), "late").step == 7


@pytest.mark.long
def test_a_run_in_a_bucket_is_amended_and_forked(s3, tmp_path):
    config = merged(tiny_config(tmp_path, train={"steps": 4, "global_batch": 4}), {"storage": s3.location})
    train_locally(config)
    amend_run(run_of(config), ["train.steps=6", "train.global_batch=6"])
    twin = config_of(fork_run(run_of(config), "twin").run)
    assert [train_locally(one).step for one in (config, twin)] == [6, 6]
    assert trajectory(twin)["digest"] == trajectory(config)["digest"]


def test_an_unchanged_fork_goes_on_as_its_parent_did_and_outlives_it(steered, tmp_path):
    parent = run_of(copy_of(steered, tmp_path))
    twin = fork_run(parent, "twin", checkpoint=6).run
    shutil.rmtree(parent.location)
    assert f"stopped at step 6 of 11 (forked from {parent.location};" in elastic("status", twin.location).out
    train_locally(config := config_of(twin))
    expected = trajectory(steered)
    assert trajectory(config) == {
        name: one if name == "digest" else one[6:] for name, one in expected.items()
    }


def test_a_fork_takes_amendments_and_leaves_its_parent_alone(config):
    location = run_of(config).location
    before = snapshot(location)
    made = elastic("fork", location, "decay", "--checkpoint", 2, "train.steps=4", "cluster.max_workers=3")
    assert made.code == 0 and snapshot(location) == before
    decay = merged(config, {"name": "decay"})
    assert config_of(run_of(decay)).cluster.max_workers == 3
    assert elastic("status", run_of(decay).location, "--json").json()["state"] == "stopped"
    assert train_locally(decay).step == 4
    assert column(decay, "step") == [3, 4] and column(decay, "loss")[0] == column(config, "loss")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "already a run"),
        (["../out"], "cannot name a folder"),
        (["new", "--checkpoint", "3"], "has no checkpoint 3"),
        (["new", "seed=2"], "no amendment can change seed"),
        (["new", "storage=elsewhere"], "parent's storage"),
    ],
)
def test_a_mistaken_fork_leaves_nothing_behind(config, arguments, message):
    before = snapshot(config["storage"])
    result = elastic("fork", run_of(config).location, *arguments)
    assert result.code == 2 and message in result.err
    assert snapshot(config["storage"]) == before


def test_a_damaged_checkpoint_is_not_forked(config):
    shard = Catalog(run_of(config)).select("latest").folder.local_path / shard_file(0)
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    result = elastic("fork", run_of(config).location, "new")
    assert result.code == 1 and "damaged" in result.err
    assert elastic("train", f"{config['storage']}/new").code == 2
