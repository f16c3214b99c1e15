"""A Ray cluster on this machine: the embedded Ray is its head alone; the drill and the tests add nodes.

It binds to loopback only, makes no outside request, and ends with its owner, however that ends.
"""

import contextlib
import json
import math
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import psutil

from elastic.cluster.warm.launcher import worker_imports
from elastic.cluster.warm.pool import POOL_VARIABLE
from elastic.cluster.worker.shipping import PACKAGE, is_installed
from elastic.errors import TrainingFailedError
from elastic.forkserver.pool import HeldPool

LOCAL_VARIABLE = "ELASTIC_LOCAL_CLUSTER"
"""Set for the drivers and workers of a local cluster, to its scratch folder."""

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray swaps 127.0.0.1 for the machine's address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Ray would still report that reports are off.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
_TUNING = {
    "RAY_worker_niceness": "0",  # Ray would put training behind every other program on the machine.
    # No worker is started that the run would not use, and nothing gathers metrics that nobody reads.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_LONGEST_SOCKET_FOLDER = 32
"""Ray adds about 75 characters to name a socket, and the limit is 107."""


class LocalNode:
    """A raylet of its own, with its workers."""

    def __init__(
        self, options: Mapping[str, object], environment: Mapping[str, str], pool: HeldPool | None
    ) -> None:
        self._pool = pool
        receive, answer = os.pipe()
        arguments = [str(os.getpid()), str(answer), json.dumps(options)]
        with tempfile.TemporaryFile("w+") as output, open(receive) as pipe:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "elastic.cluster.embedded.node", *arguments],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[answer],
                start_new_session=True,  # Ctrl-C is for the driver, which needs the workers in order to save.
            )
            os.close(answer)
            started = pipe.read()
            if not started:
                self.kill()
                output.seek(0)
                raise TrainingFailedError(f"Ray did not start on this machine:\n{output.read()[-4000:]}")
        self.address: str = json.loads(started)["address"]
        self.node_id: str = json.loads(started)["node_id"]

    def kill(self) -> None:
        """SIGKILL all the node's processes, with no notice to Ray."""
        assert self._process.stdin
        self._process.stdin.close()
        self._process.terminate()
        self._process.wait()

    def freeze(self) -> None:
        """Stop all the node's processes where they are. To the others, this is a network partition."""
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def processes(self) -> list[psutil.Process]:
        processes = psutil.Process(self._process.pid).children(recursive=True)
        if self._pool:
            # A forked worker is the fork server's child, not its node's. It has the node's pipe as input.
            pipe = _input_of(self._process.pid)
            processes += [fork for fork in self._pool.forks() if _input_of(fork.pid) == pipe]
        return processes

    def _signal(self, number: signal.Signals) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class LocalCluster:
    """A slot is room for one `worker`, by default one CPU. `env` is added to every node's environment."""

    def __init__(
        self,
        head_slots: int = 0,
        *,
        worker: Mapping[str, float] | None = None,
        dashboard: bool = False,
        warm: bool = True,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._worker = worker or {"CPU": 1}
        self._nodes: list[LocalNode] = []
        self._pool: HeldPool | None = None
        short = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER - len("/elastic-12345678")
        self._folder = tempfile.mkdtemp(prefix="elastic-", dir=None if short else "/tmp")
        self.environment = {**_PRIVATE, **_TUNING, **_token(), **_import_path(), LOCAL_VARIABLE: self._folder}
        """What a driver must add to its environment to use this cluster."""
        self.environment |= env or {}
        port = _free_port() if dashboard else None
        self.dashboard_url = f"http://127.0.0.1:{port}" if dashboard else None
        try:
            if warm and sys.platform == "linux":
                # Started first, so that its imports overlap with Ray's start.
                environment = self._node_environment({})
                self._pool = HeldPool(worker_imports(environment), environment)
                self.environment[POOL_VARIABLE] = self._pool.name
            self.head = self._start(None, head_slots, {}, port)
        except BaseException:
            self.close()
            raise
        self.address = self.environment["RAY_ADDRESS"] = self.head.address

    def add_node(self, slots: int = 1, env: Mapping[str, str] | None = None) -> LocalNode:
        """A node with room for this many workers."""
        return self._start(self.address, slots, env or {}, None)

    def node(self, node_id: str) -> LocalNode:
        return next(node for node in self._nodes if node.node_id == node_id)

    def drain(self, node: LocalNode, seconds: float = 120) -> None:
        """Give notice, as a cloud does before it takes a spot machine. The node is not killed."""
        # In a process of its own: Ray reads its settings once, and ours may be those of another cluster.
        call = (
            "import sys; from elastic.cluster.adapter.core import drain_node; "
            "drain_node(sys.argv[1], sys.argv[2], float(sys.argv[3]), 'preempted')"
        )
        arguments = [self.address, node.node_id, str(time.time() + seconds)]
        subprocess.run(
            [sys.executable, "-P", "-c", call, *arguments], env=self._node_environment({}), check=True
        )

    def close(self) -> None:
        for node in reversed(self._nodes):
            node.kill()
        if self._pool:
            self._pool.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, address: str | None, slots: int, env: Mapping[str, str], port: int | None) -> LocalNode:
        resources = {name: math.ceil(amount * slots) for name, amount in self._worker.items()}
        options = {"address": address, "folder": self._folder, "resources": resources, "dashboard_port": port}
        self._nodes.append(LocalNode(options, self._node_environment(env), self._pool))
        return self._nodes[-1]

    def _node_environment(self, extra: Mapping[str, str]) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        return {**inherited, **self.environment, **extra}


def _input_of(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/0")
    return None


def _import_path() -> dict[str, str]:
    """Our processes start with `-P`, so that a user's `tokenize.py` shadows nothing. They must find us."""
    root = PACKAGE.parent
    if is_installed(root):
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(root)]))}


def _token() -> dict[str, str]:
    """Ray keeps its token in the home folder. Where it cannot, the cluster gets one of its own."""
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return {}
    stored = Path.home() / ".ray" / "auth_token"
    if os.access(stored, os.R_OK) or os.access(Path.home(), os.W_OK):
        return {}
    return {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
