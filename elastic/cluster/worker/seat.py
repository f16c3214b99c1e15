"""Giving a worker's process the resources of its seat, as Ray does for an actor that reserves its own."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import ray

from elastic.process_tree import await_exit

DEVICE_VARIABLE = "ELASTIC_GPU"
"""The number of the worker's GPU among those that its process sees."""
_USERS_THREADS = "ELASTIC_GIVEN_THREADS"
_EXIT_SECONDS = 30


def seatless_environment(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    """For a process that starts before it has a seat."""
    of_the_job = ray.get_runtime_context().runtime_env.get("env_vars", {})
    variables = {
        # It sees all its node's GPUs. CUDA reads that list once, so it must not change with the attempt.
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        # Ray fills this in on the node, before it sets the variable itself.
        _USERS_THREADS: of_the_job.get("OMP_NUM_THREADS", "${OMP_NUM_THREADS}"),
    }
    return {**runtime_env, "env_vars": {**runtime_env.get("env_vars", {}), **variables}}


@dataclass(frozen=True)
class Seating:
    cpus: float
    gpu_ids: Sequence[str]
    predecessor: int | None
    """The pid of the process that had the seat, which has been killed."""

    def take(self) -> None:
        if self.predecessor is not None:
            with contextlib.suppress(psutil.Error):
                await_exit(psutil.Process(self.predecessor), _EXIT_SECONDS)  # It holds its memory till then.
        os.environ["OMP_NUM_THREADS"] = os.environ.get(_USERS_THREADS) or str(max(1, int(self.cpus)))
        if self.gpu_ids:
            visible, (own,) = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","), self.gpu_ids
            os.environ[DEVICE_VARIABLE] = str(visible.index(own)) if own in visible else own
