"""A pool is one fork server on each node, known by a name that a driver or a local cluster makes up."""

import contextlib
import os
import shlex
import sys
import time

import psutil

from elastic.cluster.warm.launcher import connect, start_server

POOL_VARIABLE = "ELASTIC_WARM_POOL"
"""Names a pool that is already warm. A local cluster sets it for its drivers."""

# Found through the package, since a job's working directory may lie elsewhere on another node. Where the
# package is missing, a cold start lets Ray report that.
_BOOTSTRAP = (
    "import importlib.util, os, runpy, sys; "
    "spec = importlib.util.find_spec('elastic'); "
    "spec or os.execv(sys.executable, [sys.executable, *sys.argv[2:]]); "
    "runpy.run_path(spec.submodule_search_locations[0] + '/cluster/warm/launcher.py', run_name='__main__')"
)


def launcher_command(pool: str) -> str:
    """A value for the runtime environment's `py_executable`, which Ray passes to bash."""
    python = f'"$(command -v {shlex.quote(sys.executable)} || command -v python3)"'
    return f"{python} -P -c {shlex.quote(_BOOTSTRAP)} {shlex.quote(pool)}"


class HeldPool:
    """A fork server on this machine, started ahead of need and kept until closed or until we die."""

    def __init__(self, pool: str, environment: dict[str, str]) -> None:
        self._server = psutil.Process(start_server(pool, environment) or -1)
        self._connection = connect(pool)

    def forked_for(self, node: int) -> list[psutil.Process]:
        """A fork has its launcher's input, and all of a local node's processes have the node's own pipe."""
        return [one for one in self._forks() if _input_of(one.pid) == _input_of(node)]

    def close(self) -> None:
        """Ends the server and its forks now, where closing the connection would end them in a moment."""
        processes = [*self._forks(), self._server]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.monotonic() + 5
        while any(map(is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.01)
        self._connection.close()

    def _forks(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return list(self._server.children(recursive=True))
        return []


def is_alive(process: psutil.Process) -> bool:
    """A zombie is dead: some containers have no init to reap it."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _input_of(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/0")
    return None
