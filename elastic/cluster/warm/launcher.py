"""Stands in for `python` when Ray starts a process: `launcher.py POOL SCRIPT ARGS...`.

It hands its arguments, environment and standard streams to the pool's fork server, starting one if there is
none, and lives exactly as long as the forked process. If anything goes wrong before the fork, it becomes an
ordinary `python SCRIPT ARGS...`. It runs as a script and imports little, to start fast.
"""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Mapping

from elastic.forkserver.client import Fork, start_server

PARENT_VARIABLE = "ELASTIC_RAYLET_PID"
"""Tells a forked process who would have been its parent."""
MODEL_VARIABLE = "ELASTIC_WARM_MODEL"
"""The `model_type` whose code a new server should import."""
_PARENT_CHECK_SECONDS = 0.1
# The shell exits at once. That takes the server out of our process tree, which Ray kills as a whole.
_DETACHED = ("/bin/sh", "-c", '"$@" &', "sh")


def worker_imports(environment: Mapping[str, str]) -> list[str]:
    """What a server with this environment should preload for Ray's processes."""
    return [
        f"elastic.training.engine.preload:preload {environment.get(MODEL_VARIABLE, 'gpt2')}",
        "elastic.cluster.adapter.train",
        "elastic.cluster.adapter.worker",
        "elastic.cluster.nodes.agent",
        "elastic.cluster.worker.host",
    ]


def _await_answer(fork: Fork, parent: int) -> None:
    """Exits if the raylet has: a dead node must not go on training."""
    while not select.select([fork.connection], [], [], _PARENT_CHECK_SECONDS)[0]:
        if os.getppid() != parent:
            os._exit(1)


def _run_forked(pool: str, arguments: list[str]) -> int | None:
    """The forked process's exit status, or None if there was no fork."""
    parent = os.getppid()
    if shell := start_server(pool, worker_imports(os.environ), os.environ, _DETACHED):
        shell.wait()
    fork = Fork(pool, arguments, {**os.environ, PARENT_VARIABLE: str(parent)})
    _await_answer(fork, parent)
    if not fork.await_start():
        # Held open across the exec, so that later launchers hear the refusal without waiting for imports.
        os.set_inheritable(fork.connection.detach(), True)
        return None
    for forwarded in (signal.SIGTERM, signal.SIGINT):
        signal.signal(forwarded, lambda number, _: fork.send_signal(number))
    _await_answer(fork, parent)
    return fork.wait()


def main() -> None:
    pool, *arguments = sys.argv[1:]
    status = None
    # Flags for the interpreter, which come before the script, cannot apply to one that is already running.
    if sys.platform == "linux" and not arguments[0].startswith("-"):
        with contextlib.suppress(Exception):
            status = _run_forked(pool, arguments)
    if status is None:
        print("elastic: no fork server, so this process starts cold", file=sys.stderr, flush=True)
        os.execv(sys.executable, [sys.executable, *arguments])
    os._exit(status)


if __name__ == "__main__":
    main()
