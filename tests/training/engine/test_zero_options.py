"""No setting of ZeRO's that a config may hold changes what is trained."""

import pytest

from elastic.config.deepspeed.schema import Zero
from elastic.config.load import load_config
from elastic.training.engine.settings import deepspeed_settings
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from tests.support.runs import column, tiny_config

FLAT = {
    "overlap_comm": True,
    "contiguous_gradients": False,
    "reduce_scatter": True,
    "allgather_partitions": False,
    "round_robin_gradients": True,
    "ignore_unused_parameters": False,
    "use_multi_rank_bucket_allreduce": False,
    "reduce_bucket_size": 100,
    "allgather_bucket_size": 100,
    "offload_optimizer": {"device": "cpu"},
}
EVEN = {
    "overlap_comm": False,
    "contiguous_gradients": False,
    "reduce_scatter": False,
    "reduce_bucket_size": 100,
    "offload_optimizer": {"device": "cpu"},
    "offload_param": {"device": "cpu"},
    "memory_efficient_linear": True,
    "sub_group_size": 1000,
    "stage3_prefetch_bucket_size": 0,
    "stage3_param_persistence_threshold": 100,
    "stage3_model_persistence_threshold": 0,
    "stage3_max_live_parameters": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_module_granularity_threshold": 10**6,
    "stage3_use_all_reduce_for_fetch_params": True,
    "stage3_allgather_sequential": True,
    "leaf_module": {"classes": ["GPT2Block"]},
}
SETTINGS = {"train": {"steps": 3, "global_batch": 6}, "eval": {"every": 3}}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    config = tiny_config(tmp_path_factory.mktemp("plain"), stage=0, **SETTINGS)
    train_locally(config)
    return {field: column(config, field) for field in ("loss", "grad_norm", "eval_loss")}


def assert_same_curve(folder, stage, options, expected):
    """The last step is taken at stage 0, so weights that were saved under the wrong names would show."""
    config = tiny_config(folder, stage=stage, deepspeed={"zero_optimization": options}, **SETTINGS)
    train_locally(config, 2, [Fault("pause", 2)])
    train_locally(tiny_config(folder, stage=0, **SETTINGS))
    for field, values in expected.items():
        assert column(config, field) == pytest.approx(values, abs=1e-5), field


def test_every_option_is_tried():
    assert set(Zero.model_fields) - {"stage"} <= {*FLAT, *EVEN}


@pytest.mark.parametrize(
    ("deepspeed", "wanted"),
    [
        ({}, False),
        ({"zero_optimization": {"reduce_scatter": True}}, True),
        ({"zero_optimization": {"use_multi_rank_bucket_allreduce": False}}, True),
        ({"communication_data_type": "fp16"}, True),
    ],
)
def test_reduce_scatter_is_off_only_where_it_would_add_nothing_but_a_copy(tmp_path, deepspeed, wanted):
    config = load_config(tiny_config(tmp_path, stage=2, deepspeed=deepspeed))
    assert deepspeed_settings(config, 100, None)["zero_optimization"].get("reduce_scatter", True) is wanted


@pytest.mark.parametrize(("stage", "options"), [(1, FLAT), (2, FLAT), (3, EVEN)], ids=["1", "2", "3"])
def test_all_options_together(tmp_path, stage, options, expected):
    assert_same_curve(tmp_path, stage, options, expected)


@pytest.mark.parametrize("sent_as", ["bf16", pytest.param("fp16", marks=pytest.mark.long)])
def test_stage_0_sends_gradients_in_the_type_asked_for(tmp_path, sent_as, expected):
    config = tiny_config(tmp_path, stage=0, deepspeed={"communication_data_type": sent_as}, **SETTINGS)
    train_locally(config, 2)
    assert column(config, "grad_norm") == pytest.approx(expected["grad_norm"], rel=1e-2)
    assert column(config, "grad_norm") != pytest.approx(expected["grad_norm"], rel=1e-6)


@pytest.mark.long
@pytest.mark.parametrize(
    ("stage", "key"), [*((s, key) for s in (1, 2) for key in FLAT), *((3, k) for k in EVEN)]
)
def test_each_option_alone(tmp_path, stage, key, expected):
    assert_same_curve(tmp_path, stage, {key: (EVEN if stage == 3 else FLAT)[key]}, expected)
