"""Stands in for `python` when Ray starts a process: `launcher.py POOL SCRIPT ARGS...`.

It hands its arguments, environment and standard streams to the pool's fork server, starting one if there is
none, and lives exactly as long as the forked process. If anything goes wrong before the fork, it becomes an
ordinary `python SCRIPT ARGS...`. It runs as a script and imports only the standard library, to start fast.
"""

import contextlib
import hashlib
import json
import os
import select
import signal
import socket
import struct
import sys
import time

PARENT_VARIABLE = "ELASTIC_RAYLET_PID"
"""Tells a forked process who would have been its parent."""
MODEL_VARIABLE = "ELASTIC_WARM_MODEL"
"""The `model_type` whose code a new server should import."""
SERVER_MODULE = "elastic.cluster.warm.server"
NUMBER = struct.Struct("q")
REFUSED = -1
_PARENT_CHECK_SECONDS = 0.1


def pool_address(pool: str) -> str:
    """An abstract socket, which leaves no file behind. Only processes that run the same code share one."""
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "mnt")]
    key = repr((pool, os.getuid(), sys.executable, os.path.realpath(__file__), namespaces))
    return "\0elastic-warm-" + hashlib.sha256(key.encode()).hexdigest()[:32]


def is_same_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions, so both ends ask the kernel who the other is."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def start_server(pool: str, environment: dict[str, str] | None = None) -> int | None:
    """The new server's pid, or None if the pool has one. It lives while any connection to it does."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(pool_address(pool))
        except OSError:
            return None
        listener.listen(1024)
        import subprocess

        # The shell exits at once. That takes the server out of our process tree, which Ray kills as a whole.
        server = [sys.executable, "-P", "-m", SERVER_MODULE, str(listener.fileno())]
        pid = subprocess.check_output(
            ["/bin/sh", "-c", '"$@" >/dev/null 2>&1 & echo $!', "sh", *server],
            env=environment,
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
    return int(pid)


def connect(pool: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(pool_address(pool))
    except ConnectionRefusedError:
        time.sleep(0.1)  # Another launcher has bound the socket, and is about to listen.
        connection.connect(pool_address(pool))
    if not is_same_user(connection):
        connection.close()
        raise PermissionError("the fork server's socket belongs to another user")
    return connection


def _receive_number(connection: socket.socket, parent: int) -> int | None:
    """None if the server has gone. Exits if the raylet has: a dead node must not go on training."""
    while not select.select([connection], [], [], _PARENT_CHECK_SECONDS)[0]:
        if os.getppid() != parent:
            os._exit(1)
    with contextlib.suppress(OSError, struct.error):
        return int(NUMBER.unpack(connection.recv(NUMBER.size, socket.MSG_WAITALL))[0])
    return None


def _run_forked(pool: str, arguments: list[str]) -> int | None:
    """The forked process's exit status, or None if there was no fork."""
    parent = os.getppid()
    start_server(pool)
    connection = connect(pool)
    environment = {**os.environ, PARENT_VARIABLE: str(parent)}
    request = json.dumps({"arguments": arguments, "environment": environment, "cwd": os.getcwd()}).encode()
    socket.send_fds(connection, [NUMBER.pack(len(request))], [0, 1, 2])
    connection.sendall(request)
    pid = _receive_number(connection, parent)
    if pid is None:
        return None
    if pid == REFUSED:
        # Held open across the exec, so that later launchers hear the refusal without waiting for imports.
        os.set_inheritable(connection.detach(), True)
        return None
    for forwarded in (signal.SIGTERM, signal.SIGINT):
        signal.signal(forwarded, lambda number, _: os.kill(pid, number))
    status = _receive_number(connection, parent)
    if status is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        return 1
    return status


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
