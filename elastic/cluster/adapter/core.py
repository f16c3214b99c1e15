"""Ray Core's private names."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# Each function below says why it needs its private names.
from ray._private import auto_init_hook, ray_constants, services, state, worker
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.core.generated.autoscaler_pb2 import DrainNodeReason

_OBJECT_STORE_BYTES = 100 * 2**20
"""Only the job's description passes through the object store."""


def free_resources() -> dict[str, dict[str, float]]:
    """By node. `ray.available_resources` gives only the cluster's total."""
    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    """`ray.nodes` does not show a drain, and the state API needs a dashboard."""
    return set(state.state.get_draining_nodes())


def autoscaler_limits() -> dict[str, float]:
    """The most of each resource, or nothing with no autoscaler. No public call tells of nodes not started."""
    return dict(state.state.get_max_resources_from_cluster_config() or {})


def drain_node(address: str, node_id: str, deadline: float, message: str) -> None:
    """Announce that the node will be taken away at `deadline`, in Unix time.

    The only other way is `ray drain-node`, a hidden command that would take seconds of the notice to start.
    """
    accepted, refusal = GcsClient(address=address).drain_node(
        node_id, DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION, message, int(deadline * 1000)
    )
    if not accepted:
        raise RuntimeError(f"Ray refused to drain node {node_id}: {refusal}")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def diverted_output(write: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Open before connecting: what workers print, and Ray's alerts, go to `write` and not to the terminal.

    Ray's one setting for this, `log_to_driver`, either prints the lines or drops them.
    """

    def handle(batch: Mapping[str, Any], ignore_prefix: bool = False) -> None:
        for line in batch.get("lines", ()):
            write(f"[{batch.get('ip') or 'ray'} {batch.get('pid')}] {line}")

    return replaced(worker, "print_to_stdstream", handle)


def on_loopback() -> contextlib.AbstractContextManager[None]:
    """Ray reads its variable for this only on import."""
    return replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


class _PrivateNode(Node):
    def start_api_server(self, *, include_dashboard: bool | None, **options: Any) -> None:
        # This process asks cloud metadata services where it is, whatever the usage settings, unless HOME
        # holds a cluster config. Ray starts it even with no dashboard.
        if not include_dashboard:
            return
        home = Path(tempfile.mkdtemp(dir=self.temp_dir))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        before = dict(os.environ)
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(Path.home() / ".ray" / "auth_token"))
        os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        os.environ["HOME"] = str(home)
        try:
            super().start_api_server(include_dashboard=True, **options)
        finally:
            os.environ.clear()
            os.environ.update(before)


def start_node(
    *, address: str | None, folder: str, resources: Mapping[str, float], dashboard_port: int | None
) -> dict[str, Any]:
    """Start a node's processes as children of this one: a head, unless `address` names one.

    `ray start` leaves its processes behind if it is killed, and cannot add a node that stays on loopback.
    """
    ensure_token_if_auth_enabled(create_token_if_missing=address is None)
    custom = dict(resources)
    parameters = RayParams(
        gcs_address=address,
        node_ip_address="127.0.0.1",
        temp_dir=folder,
        num_cpus=int(custom.pop("CPU", 0)),
        num_gpus=int(custom.pop("GPU", 0)),
        resources=custom,
        object_store_memory=_OBJECT_STORE_BYTES,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_dashboard=dashboard_port is not None,
        dashboard_port=dashboard_port,
        no_monitor=True,
        include_log_monitor=address is None,  # The nodes share one folder of logs.
    )
    # With `spawn_reaper`, the kernel ends them even if this process is killed before it can.
    node = _PrivateNode(parameters, head=address is None, shutdown_at_exit=False, spawn_reaper=True)
    services.wait_for_node(node.gcs_address, node.plasma_store_socket_name, 120)
    return {"address": node.gcs_address, "node_id": node.node_id}


def disconnect() -> None:
    """`ray.shutdown`, in a process whose other threads go on.

    Ray destroys its core worker some time before it lets go of it, and ends the process if it is used
    meanwhile. Any thread uses it, by freeing an `ObjectRef` or by running the garbage collector.
    """
    worker.disconnect()
    driver = worker.global_worker
    if hasattr(driver, "core_worker"):
        driver.core_worker = SimpleNamespace(shutdown_driver=driver.core_worker.shutdown_driver)
    worker.shutdown()


def set_auto_init(enabled: bool) -> bool:
    """Whether a Ray call with no connection starts a cluster. Returns the setting as it was.

    Ray reads its variable for this only on import.
    """
    before: bool = auto_init_hook.enable_auto_connect
    auto_init_hook.enable_auto_connect = enabled
    return before
