import shlex

import pytest

from elastic.config.changes import check_same_run
from elastic.errors import ConfigError
from elastic.runs.course import Course
from elastic.runs.run import RunRecord
from tests.support.configs import minimal_config


def check(*overrides, base=()):
    check_same_run(minimal_config(*base), minimal_config(*base, *overrides))


def test_workers_stage_cadences_retention_and_paths_may_change():
    check(
        "cluster.max_workers=8",
        "deepspeed=configs/deepspeed/zero3.json",
        "eval.every=7",
        "checkpoint={every: 10m, keep_best: 5}",
        "guard.max_rollbacks=2",
        "train.activation_checkpointing=true",
        "train.threads=4",
        "data.train=[moved/*.txt, moved/more.txt]",
        "storage=s3://bucket/runs",
        "tracking.tensorboard=false",
        "deepspeed.communication_data_type=bf16",
    )


@pytest.mark.parametrize(
    ("override", "line"),
    [
        ("train.global_batch=16", "train.global_batch was 8, and is now 16"),
        ("train.micro_batch=2", "train.micro_batch was 1, and is now 2"),
        ("train.precision=bf16", "train.precision was fp32, and is now bf16"),
        ("seed=1", "seed was 0, and is now 1"),
        ("model.config.n_layer=3", "model.config.n_layer was 2, and is now 3"),
        ("model.config.n_head=1", "model.config.n_head was not set, and is now 1"),
        ("model.lora={}", "model.lora.r was not set, and is now 8"),
        ("task.type=bert", "task.type was causal_lm, and is now bert"),
        ("data.seq_len=64", "data.seq_len was 512, and is now 64"),
        ("data.eval=held-out.txt", 'data.eval was a split of data.train, and is now ["eval"]'),
        ("eval.max_samples=9", "eval.max_samples was not set, and is now 9"),
        ("schedule.warmup=5", "schedule.warmup was 0, and is now 5"),
        ("deepspeed.gradient_clipping=0.5", "optimizer.clip was 1.0, and is now 0.5"),
    ],
)
def test_a_change_of_trajectory_or_scores_is_refused_with_the_field_and_both_values(override, line):
    with pytest.raises(ConfigError) as refusal:
        check(override)
    assert line in str(refusal.value)


@pytest.mark.parametrize(
    ("base", "override"),
    [
        ("train.exact=true", "train.threads=2"),
        ("train.precision=fp16", "deepspeed.fp16.initial_scale_power=8"),
        (
            "data.train=[{name: a, files: a, weight: 1}, {name: b, files: b, weight: 1}]",
            "data.train.0.weight=2",
        ),
    ],
)
def test_a_setting_is_fixed_where_it_matters(base, override):
    with pytest.raises(ConfigError, match=override.split(".")[1].split("=")[0]):
        check(override, base=[base])


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.steps=200"],
        ["train.epochs=2"],
        ["optimizer.lr=1e-5", "optimizer.betas=[0.8, 0.9]", "schedule.type=wsd"],
        ["data.train=[{name: a, files: 'my $files/*.txt', weight: 1}, {name: b, files: b, weight: 2}]"],
        ["data.eval=held-out.txt", "eval.max_samples=9"],
        ["model.config.attn_implementation=eager", "train.precision=bf16"],
    ],
)
def test_a_refusal_gives_the_amend_command_that_makes_the_change(overrides):
    with pytest.raises(ConfigError) as refusal:
        check(*overrides)
    command = shlex.split(str(refusal.value).splitlines()[-1])
    assert command[:3] == ["elastic", "amend", "runs/demo"]
    assert minimal_config(*command[3:]) == minimal_config(*overrides)


def test_a_refusal_offers_no_command_for_what_cannot_be_amended():
    with pytest.raises(ConfigError, match="No amendment can change seed") as refusal:
        check("seed=1", "optimizer.lr=1e-5")
    assert "elastic amend" not in str(refusal.value)


def test_a_key_added_after_the_run_began_counts_as_its_default():
    record = RunRecord(config=minimal_config().model_dump(mode="json"), steps=100, steps_per_epoch=1, data={})
    del record.config["optimizer"]["bias_correction"]
    Course().accept(record, minimal_config(), 0)
    with pytest.raises(ConfigError, match="bias_correction was true"):
        Course().accept(record, minimal_config("optimizer.bias_correction=false"), 0)
