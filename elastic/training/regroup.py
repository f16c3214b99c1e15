"""Ending an attempt inside a worker's process, so that the process can join the next one."""

import contextlib
import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

# Private: PyTorch lists its process groups nowhere else, and has no public way to abort NCCL's together.
from torch.distributed.distributed_c10d import _abort_process_group, _world

from elastic.training.setup.allocator import returning_freed_memory

_OUR_THREADS = "elastic-"
_UNUSED_TAG = 2**30
_GLANCE_SECONDS = 0.02
_SLACK_BYTES = 2**29
"""What libraries may come to keep for themselves, such as cuBLAS's workspaces and compiled kernels."""


class AttemptEndedError(Exception):
    """Raised in a worker's threads to make them leave an attempt that is over."""


class NotReusableError(Exception):
    """This process must make way for a new one."""


class WorkerProcess:
    """What outlasts an attempt. The host calls `check` wherever a thread gives a sign of life."""

    def __init__(self) -> None:
        self._ended = False
        self._excepthook = sys.excepthook
        self._first_resident: int | None = None

    def check(self) -> None:
        if self._ended:
            raise AttemptEndedError("the driver has ended this attempt")

    def leave_attempt(
        self, training: threading.Thread, seconds: float, nudge: Callable[[], object] = lambda: None
    ) -> None:
        """Stop the attempt's threads wherever they are, and free all that it held. Call it beside them.

        `nudge` is called again and again, to free the training thread from any wait of the host's own.
        """
        # Imported here, so that the driver, which imports this module, does not pay for DeepSpeed.
        from elastic.training.engine import teardown

        deadline, self._ended = time.monotonic() + seconds, True
        if torch.cuda.is_initialized():
            # A thread starts on the first GPU, where freeing pinned memory would open a context.
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        with returning_freed_memory(was_kept=not torch.cuda.is_initialized()):
            while True:
                nudge()
                break_collectives()  # Each time, since the thread may still be making groups.
                if _has_ended(training, deadline):
                    break
            break_collectives()
            teardown.take_apart()
            # The threads of an idle pool end only once the pool is collected.
            gc.collect()
            while threads := [one for one in threading.enumerate() if one.name.startswith(_OUR_THREADS)]:
                _has_ended(threads[0], deadline)
                gc.collect()
            if dist.is_initialized():
                dist.destroy_process_group()
            _world.group_count = 0  # Groups are named by it, and a rendezvous that failed has counted too.
            if teardown.holds_a_model():
                gc.collect()
        if teardown.holds_a_model():
            raise NotReusableError("something still refers to the last attempt's model")
        self._check_memory()
        sys.excepthook = self._excepthook  # Each process group wraps it once more.
        self._ended = False

    def _check_memory(self) -> None:
        if torch.cuda.is_initialized():
            if (held := torch.cuda.memory_allocated()) > _SLACK_BYTES:
                raise NotReusableError(f"it still holds {held >> 20} MB of its GPU")
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.empty_cache()  # NCCL allocates outside the cache, and the next shards may differ.
        resident = psutil.Process().memory_info().rss
        self._first_resident = self._first_resident or resident
        if (growth := resident - self._first_resident) > max(_SLACK_BYTES, self._first_resident // 4):
            raise NotReusableError(f"it has grown by {growth >> 20} MB since its first attempt")


def break_collectives() -> None:
    """End every collective that waits for a peer, in any thread, and make later ones raise."""
    groups = [*_world.pg_names]
    # These go first. An aborted NCCL collective returns garbage, which no save may then be able to commit.
    on_cpu = [group for group in groups if group.name() == "gloo"]
    for group in on_cpu:
        _close_connections(group)
    if len(on_cpu) < len(groups):
        _abort_process_group()


def _close_connections(group: Any) -> None:
    """Gloo's `abort` does nothing. But when a receive times out, it closes all that group's connections."""
    # Private: a group has a set of connections for each network interface, and the tag chooses among them.
    interfaces = len(group._get_backend(torch.device("cpu")).options._devices)
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + interfaces):
        # A receive from a peer that has gone fails at once, and closes nothing.
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, tag).wait(timedelta(milliseconds=1))


def _has_ended(thread: threading.Thread, deadline: float) -> bool:
    thread.join(_GLANCE_SECONDS)
    if thread.is_alive() and time.monotonic() > deadline:
        raise NotReusableError(f"its thread {thread.name} has not ended")
    return not thread.is_alive()
