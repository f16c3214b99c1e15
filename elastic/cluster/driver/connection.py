"""Connecting to Ray: the cluster that the environment names, or an embedded one."""

import contextlib
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from elastic.cluster.driver.job_folder import await_unpacking
from elastic.cluster.driver.logs import RunLog
from elastic.cluster.embedded.cluster import LOCAL_VARIABLE, LocalCluster
from elastic.cluster.policy.sizes import largest_size, worker_resources
from elastic.cluster.warm.launcher import MODEL_VARIABLE
from elastic.cluster.warm.pool import POOL_VARIABLE, launcher_command
from elastic.config.cluster import ClusterConfig
from elastic.config.schema import RunConfig
from elastic.errors import ConfigError
from elastic.training.driver import ClusterLostError
from elastic.training.setup.allocator import huge_page_setting

RAY_THREAD = "elastic-ray"
"""The name of every thread of ours that calls Ray. None may outlive the connection."""
CLUSTER_LOST = "lost the Ray cluster"
STORAGE_FAILED_EARLY = "Storage failed before this job began to train, so the run is as it was."
"""`elastic submit` looks for these two in a job's last words."""
_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_OWN_INTERPRETER = ("py_executable", "container", "image_uri")


@dataclass(frozen=True)
class Connection:
    runtime_env: Mapping[str, Any]
    """For every process that the run starts."""
    local: bool
    """No node will join unless someone on this machine adds it."""
    cwd: str
    """Where the run's relative paths begin."""
    has_dashboard: bool


def in_ray_job() -> bool:
    return _JOB_VARIABLE in os.environ


def check_placement(config: RunConfig) -> None:
    """Refuse, before any work is done, what could never run here."""
    address = _address()
    if in_ray_job():
        check_job_storage(config)
    if address and "://" in address:
        raise ConfigError(
            f"RAY_ADDRESS is {address}, but a driver must run on a node of its cluster; "
            "use `elastic submit`, or set RAY_ADDRESS=auto there"
        )
    if is_embedded():
        embedded_slots(config)


def check_job_storage(config: RunConfig) -> None:
    if "://" not in config.storage and not os.path.isabs(os.path.expanduser(config.storage)):
        raise ConfigError(
            f"storage: {config.storage} is relative, and a Ray job's folder is temporary; "
            "give an absolute path that all nodes share, or an s3:// or gs:// URI"
        )


def local_gpus(cluster: ClusterConfig) -> int:
    """Those of this machine that the run may use."""
    if cluster.device == "cpu":
        return 0
    import torch

    return torch.cuda.device_count()


def embedded_slots(config: RunConfig) -> int:
    """With no GPU, as many as the run could use, even on fewer cores."""
    cluster, gpus = config.cluster, local_gpus(config.cluster)
    if (gpus or cluster.device == "gpu") and gpus < cluster.min_workers:
        raise ConfigError(
            f"cluster.min_workers is {cluster.min_workers} and each worker needs a GPU, but this machine "
            f"shows {gpus}; lower it, set cluster.device=cpu, or set RAY_ADDRESS to a cluster"
        )
    wanted = largest_size(cluster, config.train.micro_batches)
    return min(wanted, gpus) if gpus else wanted


def worker_environment(cluster: ClusterConfig, model_type: str) -> dict[str, str]:
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if cluster.device == "cpu" else {}  # DeepSpeed takes any it sees.
    return {MODEL_VARIABLE: model_type, **huge_page_setting(), **hidden}


def share_of_cores(workers: int) -> dict[str, str]:
    """Ray would give each worker one thread, and leave the rest of this machine idle."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // workers))}


@contextlib.contextmanager
def connect(config: RunConfig, model_type: str, log: RunLog) -> Iterator[Connection]:
    cluster, environment = config.cluster, worker_environment(config.cluster, model_type)
    cwd = os.getcwd()
    with contextlib.ExitStack() as stack:
        if is_embedded():
            embedded = LocalCluster(
                embedded_slots(config),
                worker=worker_resources(cluster, local_gpus(cluster) > 0),
                warm=cluster.warm_start,
                env=environment | share_of_cores(embedded_slots(config)),
            )
            stack.enter_context(embedded)
            stack.enter_context(_environment(embedded.environment))

        import ray

        from elastic.cluster.adapter import train

        stack.enter_context(_environment(train.DRIVER_SETTINGS))
        stack.enter_context(
            log.capturing("ray", "ray.train", "ray.data", "elastic.cluster", "elastic.checkpoint")
        )
        stack.enter_context(joined(log.write))
        context = ray.init(ignore_reinit_error=True)  # It only describes the connection that is there.

        runtime_env: dict[str, Any] = {"env_vars": environment}
        inherited = ray.get_runtime_context().runtime_env
        if cluster.warm_start and not any(inherited.get(key) for key in _OWN_INTERPRETER):
            runtime_env["py_executable"] = launcher_command(
                os.environ.get(POOL_VARIABLE) or secrets.token_hex(8)
            )
        stack.enter_context(train.our_classes_in_ray_train())
        yield Connection(runtime_env, LOCAL_VARIABLE in os.environ, cwd, bool(context.dashboard_url))


@contextlib.contextmanager
def joined(write: Callable[[str], None]) -> Iterator[None]:
    """Connected to a cluster that is already up. What its workers print goes to `write`."""
    import ray

    from elastic.cluster.adapter import core

    with contextlib.ExitStack() as stack:
        if LOCAL_VARIABLE in os.environ:
            stack.enter_context(core.on_loopback())
        if not ray.is_initialized():
            stack.enter_context(core.diverted_output(write))
            _init()
            # A thread that outlived the connection would otherwise start a cluster of its own.
            stack.callback(_disconnect, core.set_auto_init(False))
        if in_ray_job():
            await_unpacking()
        try:
            yield
        except ray.exceptions.RayError as error:
            raise ClusterLostError(
                f"{CLUSTER_LOST}: {error}\nThe same command goes on from storage, on any cluster."
            ) from error


def _address() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def is_embedded() -> bool:
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not (connected or _address() or in_ray_job())


def _init() -> None:
    import ray

    address = _address() or "auto"
    try:
        ray.init(address, configure_logging=False, log_to_driver=True)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise ClusterLostError(
            f"cannot join the Ray cluster at {address}: {error}\nUnset RAY_ADDRESS to train on this machine."
        ) from None


def _disconnect(auto_init: bool) -> None:
    from elastic.cluster.adapter import core

    deadline = time.monotonic() + 20
    threads = [thread for thread in threading.enumerate() if thread.name == RAY_THREAD]
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    core.disconnect()
    if not any(thread.is_alive() for thread in threads):
        core.set_auto_init(auto_init)


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
