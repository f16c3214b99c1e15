"""An upgrade of Ray that moves a private name fails here, by name, and not in the middle of a run."""

import inspect
import os
import re
import socket
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from pyarrow.fs import LocalFileSystem
from ray._raylet import InnerGcsClient

import elastic.cluster
from elastic.cluster.adapter import core, train

OVERRIDES = {
    core._PrivateNode: ["start_api_server"],
    train._Mirror: ["_maybe_load_state_from_storage", "register_checkpoint", "_save_state", "_notify"],
    train._Storage: ["_create_validation_file", "_check_validation_file"],
    train._RunConfig: ["storage_context"],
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
    (train.TrainAutoscalingCoordinatorClient, "send_resource_request"),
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


def test_ray_does_not_probe_the_runs_storage(tmp_path):
    config = train._RunConfig(name="run", storage_path=str(tmp_path), storage_filesystem=LocalFileSystem())
    assert config.storage_context.experiment_fs_path == str(tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("node_ip", "given", "used"),
    [
        ("192.0.2.7", None, "eth1"),
        ("127.0.0.1", None, "lo"),
        ("192.0.2.7", "ib0", "ib0"),
        ("192.0.2.9", None, None),
    ],
)
def test_gloo_uses_the_interface_of_rays_address_unless_told_otherwise(monkeypatch, node_ip, given, used):
    addresses = {"lo": "127.0.0.1", "eth0": "198.51.100.1", "eth1": "192.0.2.7"}
    table = {name: [SimpleNamespace(family=socket.AF_INET, address=one)] for name, one in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: table)
    monkeypatch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": given} if given else {})
    train._bind_gloo(node_ip)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == used


def test_the_autoscaler_hears_at_once_that_workers_now_need_gpus(monkeypatch):
    request, sent = train.AutoscalerRequest("run", 4), []
    monkeypatch.setattr(
        request._client, "send_resource_request", lambda scaling, _: sent.append(scaling.use_gpu)
    )
    request._client._latest_autoscaling_request_time = float("inf")  # No renewal is due.
    for worker in ({"CPU": 1}, {"CPU": 1}, {"CPU": 1, "GPU": 1}):
        request.renew(worker)
    assert sent == [False, True]
