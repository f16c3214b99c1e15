"""An upgrade of Ray that moves a private name fails here, by name, and not in the middle of a run."""

import inspect
import re
from pathlib import Path

import pytest
from ray._raylet import InnerGcsClient

import elastic.cluster
from elastic.cluster.adapter import core, train

OVERRIDES = {
    core._PrivateNode: ["start_api_server"],
    train._Mirror: ["_maybe_load_state_from_storage", "register_checkpoint", "_save_state", "_notify"],
    train._Backend: ["on_start", "on_shutdown"],
    train._FixedSize: ["after_controller_start", "_maybe_send_resource_request"],
    train._Controller: ["_poll_workers", "worker_group_cls"],
    train._observed_group(None): ["_create_placement_group", "_init_train_context_on_workers"],
    train.AttemptTrainer: ["_create_default_callbacks", "_initialize_and_run_controller"],
}
NAMES = [(ours.__base__, name) for ours, names in OVERRIDES.items() for name in names] + [
    (core.worker, "print_to_stdstream"),
    (core.auto_init_hook, "enable_auto_connect"),
    (core.ray_constants, "ENABLE_RAY_CLUSTER"),
    (core.state, "available_resources_per_node"),
    (core.state.state, "get_draining_nodes"),
    (core.state.state, "get_max_resources_from_cluster_config"),
    (InnerGcsClient, "drain_node"),
    (train.controller_module, "CheckpointManager"),
    (train.group_module, "SynchronizationActor"),
    (train.TrainAutoscalingCoordinatorClient, "maybe_send_resource_request"),
]


@pytest.mark.parametrize(("owner", "name"), NAMES, ids=[name for _, name in NAMES])
def test_ray_still_has_each_private_name_that_we_override_or_replace(owner, name):
    assert hasattr(owner, name), f"{owner}.{name} has moved: update elastic/cluster/adapter"


def test_ray_starts_a_workers_context_with_the_arguments_that_our_override_gives():
    def keywords(group):
        return set(re.findall(r"\b(\w+)=\w", inspect.getsource(group._init_train_context_on_workers)))

    assert keywords(train._observed_group(None)) == keywords(train.WorkerGroup)


def test_only_the_adapter_imports_private_parts_of_ray():
    package = Path(elastic.cluster.__file__).parent
    users = [path for path in package.rglob("*.py") if re.search(r"\bray(\.\w+)*\._[a-z]", path.read_text())]
    assert {path.parent.name for path in users} == {"adapter"}
