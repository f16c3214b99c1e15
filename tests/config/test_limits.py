"""Every number in a config has a limit. Past it comes a message, and up to it nothing crashes."""

from fnmatch import fnmatchcase
from typing import get_args

import pytest

from elastic.config.deepspeed.schema import DeepSpeedFile
from elastic.config.limits import LIMITS, MAX_NUMBER, MAX_WHOLE_NUMBER
from elastic.config.load import load_config
from elastic.config.schema import RunConfig
from elastic.config.validation import sections_in, validate_section
from elastic.errors import ConfigError
from elastic.tasks.registry import BUILT_IN, task_class
from elastic.training.local import train_locally
from tests.support.capped import run_capped
from tests.support.cli import write_config
from tests.support.configs import MINIMAL, minimal_config
from tests.support.recipes import recipe_config
from tests.support.runs import column, tiny_config


def _number_type(annotation):
    if annotation in (int, float):
        return annotation
    is_collection = str(annotation).startswith(("list", "dict", "tuple"))
    return None if is_collection else next(filter(None, map(_number_type, get_args(annotation))), None)


def numeric_keys(model, prefix=""):
    for name, field in model.model_fields.items():
        if kind := _number_type(field.annotation):
            yield prefix + name, kind
        elif "list" not in str(field.annotation):
            for section in sections_in(field.annotation):
                yield from numeric_keys(section, f"{prefix}{name}.")


OURS = dict(numeric_keys(RunConfig))
OPTIONS = [(task, *pair) for task in BUILT_IN for pair in numeric_keys(task_class(task).Options, "task.")]
NEEDS = {
    "deepspeed.optimizer.": ["deepspeed.optimizer.type=Adam"],
    "deepspeed.scheduler.": ["deepspeed.scheduler.type=WarmupCosineLR"],
    "optimizer.muon.": ["optimizer.type=muon"],
    "schedule.decay_": ["schedule.type=warmup_linear_decay_exp"],
    "schedule.decay": ["schedule.type=wsd"],
    "train.micro_batch": ["train.global_batch=1048576"],
    "cluster.min_workers": ["train.global_batch=1048576"],
}


def setting(key, value):
    return [*next((needs for start, needs in NEEDS.items() if key.startswith(start)), []), f"{key}={value}"]


def largest(key, kind):
    stated = [limit.most for pattern, limit in LIMITS.items() if fnmatchcase(key, pattern)]
    return stated[0] if stated else MAX_WHOLE_NUMBER if kind is int else MAX_NUMBER


@pytest.mark.parametrize("huge", ["1e308", "1" + "0" * 40, "1" + "0" * 5000, ".inf"], ids=len)
def test_a_huge_value_of_any_key_is_refused(huge):
    theirs = dict(numeric_keys(DeepSpeedFile, "deepspeed."))
    assert len(OURS) > 35 and len(theirs) > 25
    for key in [*OURS, *theirs]:
        with pytest.raises(ConfigError):
            minimal_config(*setting(key, huge))
            pytest.fail(f"{key} took it")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epochs=1e308", "train.epochs is 1e+308, but the limit is 1,000,000"),
        (
            f"train.global_batch={10**12}",
            "train.global_batch is 1,000,000,000,000, but the limit is 1,048,576",
        ),
        (f"deepspeed.train_batch_size={10**12}", "train.global_batch is 1,000,000,000,000"),
        ("cluster.resources.disk=1e-9", "cluster.resources.disk is 1e-09, but must be at least 0.0001"),
        ("optimizer.clip=1e-40", "must be at least 1e-12"),
        ("task={type: condenser, n_head_layers: 1000000}", "task.n_head_layers is 1,000,000"),
    ],
)
def test_the_message_names_the_key_and_the_limit(override, message):
    with pytest.raises(ConfigError) as refusal:
        minimal_config(override)
    assert message in str(refusal.value)


def test_a_time_that_is_meant_never_to_come_is_accepted():
    times = ("hang_timeout", "start_timeout", "grow_after", "avoid_node_for")
    config = minimal_config("checkpoint.every=999999999h", *(f"cluster.{key}=1e12" for key in times))
    assert [getattr(config.cluster, key) for key in times] == [1e12] * 4


def test_a_stored_config_and_a_custom_tasks_options_are_not_limited():
    assert validate_section(RunConfig, MINIMAL | {"cluster": {"hang_timeout": 1e99}})
    assert minimal_config("task={type: 'mine:Task', n_head_layers: 1e99}")


def test_check_answers_within_a_cap_at_the_largest_batches_and_lengths(tmp_path):
    path = write_config(tmp_path, tiny_config(tmp_path))
    cases = [
        [
            "train.global_batch=1048576",
            "train.micro_batch=1",
            "train.epochs=1e6",
            "cluster.min_workers=65536",
        ],
        ["train.global_batch=1048576", "train.micro_batch=65536", f"train.steps={10**12}"],
        [f"train.global_batch={10**12}"],
    ]
    results = run_capped([["check", path, *case] for case in cases], megabytes=1500)
    assert [result.code for result, _ in results] == [0, 0, 2]


@pytest.mark.long
def test_check_answers_within_a_cap_with_any_key_at_its_largest_or_smallest(tmp_path):
    path = write_config(tmp_path, tiny_config(tmp_path, train={"global_batch": 256}))
    cases = [(path, key, kind) for key, kind in OURS.items()]
    for task, key, kind in OPTIONS:
        config = recipe_config(tmp_path, "bert" if task == "mlm" else task, name=task, task={"type": task})
        cases.append((write_config(tmp_path, config), key, kind))
    commands = [
        ["check", config, *setting(key, value)]
        for config, key, kind in cases
        for value in [largest(key, kind), *([1e-320] if kind is float else [])]
    ]
    results = [result for result, _ in run_capped(commands, megabytes=1500)]
    assert [(command, one.err) for command, one in zip(commands, results, strict=True) if one.code % 2] == []
    assert sum(one.code == 0 for one in results) > len(results) / 2


def test_a_run_trains_with_every_count_and_time_at_its_limit(tmp_path):
    free = ("seed", "eval.", "checkpoint.", "guard.", "cluster.", "optimizer.clip", "schedule.warmup")
    keys = {key: kind for key, kind in OURS.items() if key.startswith(free)}
    del keys["cluster.min_workers"], keys["checkpoint.min_improvement"], keys["guard.audit_tolerance"]
    overrides = [f"{key}={largest(key, kind)}" for key, kind in keys.items()]
    config = load_config(tiny_config(tmp_path, train={"steps": 2}), overrides)
    assert train_locally(config).step == 2
    assert None not in column(config, "loss")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train." + "9" * 5000 + "=a", "cannot set"),
        ("model.config" + ".a" * 3000 + "=1", "nested more than 32 deep"),
        ("data.train=caf\udce9.txt", "not UTF-8"),
    ],
    ids=["index", "depth", "bytes"],
)
def test_an_override_that_could_not_be_stored_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        minimal_config(override)


def test_a_worker_may_reserve_memory_in_bytes():
    assert minimal_config("cluster.resources.memory=8e9").cluster.resources == {"memory": 8e9}
