"""Getting the stack of a worker that no longer answers, with no debugger's privileges."""

import contextlib
import faulthandler
import os
import signal
import time
from functools import cache
from pathlib import Path

import psutil

_DUMP = signal.SIGUSR2
_DUMP_SECONDS = 3


@cache
def offer_stack(scratch: Path) -> None:
    """Run in a worker. The handler is in C, so it runs whoever holds the GIL."""
    path = _stack_file(scratch, psutil.Process())
    faulthandler.register(
        _DUMP, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), all_threads=True
    )


def take_stack(scratch: Path, pid: int) -> str:
    """Run on the worker's node. A stopped worker is woken to answer, so end it next."""
    with contextlib.suppress(psutil.Error, OSError):
        worker = psutil.Process(pid)
        path = _stack_file(scratch, worker)
        if not path.exists():
            return ""
        worker.send_signal(_DUMP)
        worker.resume()
        deadline, stack = time.monotonic() + _DUMP_SECONDS, ""
        while time.monotonic() < deadline:
            time.sleep(0.05)
            if stack and stack == path.read_text():
                break
            stack = path.read_text()
        return stack
    return ""


def end_worker(scratch: Path, pid: int) -> None:
    """SIGKILL frees a GPU at once, and works on a frozen process. Ray would wait, and ask politely first."""
    with contextlib.suppress(psutil.Error, OSError):
        worker = psutil.Process(pid)
        _stack_file(scratch, worker).unlink()  # Absent unless this very process is one of our workers.
        worker.kill()


def _stack_file(scratch: Path, process: psutil.Process) -> Path:
    """Named by the start time too, since a pid can pass to another process."""
    since_boot = round((process.create_time() - psutil.boot_time()) * 100)
    return scratch / f"elastic-stack-{process.pid}-{since_boot}"
