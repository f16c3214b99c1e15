"""The driver's hand on each node that it may use.

Starting it warms the node's fork server, and it keeps that alive. It holds the workers' copies in memory,
and dies with the driver.
"""

import itertools
import logging
import os
import sys
import threading
import time
from typing import Any

import psutil
import ray

from elastic.checkpoint.memory.node import NodeMemory
from elastic.cluster.adapter.core import drain_node
from elastic.cluster.nodes import stacks
from elastic.cluster.nodes.storage_mark import StorageMark
from elastic.cluster.policy.retries import backoff
from elastic.cluster.runtime import scratch_folder
from elastic.cluster.warm.launcher import PARENT_VARIABLE
from elastic.cluster.warm.pool import is_alive
from elastic.cluster.worker.shipping import enter_directory
from elastic.config.cluster import ClusterConfig
from elastic.config.schema import RunConfig
from elastic.errors import HubUnavailableError
from elastic.models.repository import fetch_base


class NodeAgent:
    def __init__(self, cluster: ClusterConfig, cwd: str, has_workers: bool) -> None:
        enter_directory(cwd)
        self._has_workers = has_workers
        self._memory = NodeMemory()
        self._raylet = psutil.Process(int(os.environ.get(PARENT_VARIABLE, os.getppid())))
        if cluster.spot_notices and has_workers:
            threading.Thread(target=_drain_on_notice, args=(cluster,), daemon=True).start()

    def make_ready(self, mark: StorageMark, config: RunConfig) -> bool:
        """Whether this node sees the run's folder. It also fetches what workers need whole."""
        if not mark.is_visible():
            return False
        for failures in itertools.count(1) if self._has_workers else ():
            try:
                fetch_base(config)
                break
            except HubUnavailableError as error:
                print(f"{error}; trying again in {backoff(failures):.0f} s", file=sys.stderr, flush=True)
                time.sleep(backoff(failures))
        return True

    def is_well(self) -> bool:
        """A process outlives its raylet by a moment, in which the node would seem usable."""
        return is_alive(self._raylet)

    def use_memory(self, method: str, *arguments: object) -> Any:
        return getattr(self._memory, method)(*arguments)

    def take_stack(self, pid: int) -> str:
        return stacks.take_stack(scratch_folder(), pid)

    def end_worker(self, pid: int) -> None:
        stacks.end_worker(scratch_folder(), pid)


def _drain_on_notice(cluster: ClusterConfig) -> None:
    from elastic.cluster.nodes.spot import await_notice

    assert cluster.spot_notices
    context = ray.get_runtime_context()
    deadline = await_notice(cluster.spot_notices, cluster.spot_endpoint)
    while True:
        try:
            # Ray refuses a deadline that has passed, and the node is worth leaving all the same.
            drain_node(
                context.gcs_address, context.get_node_id(), max(deadline, time.time() + 5), "spot notice"
            )
            return
        except Exception:
            logging.getLogger(__name__).exception("could not drain this node; trying again")
            time.sleep(1)
