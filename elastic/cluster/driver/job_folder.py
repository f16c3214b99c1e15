"""A Ray job's working folder, on a machine that runs several nodes.

Raylets on one machine share the folder, and each deletes it and unpacks it anew as the driver connects. Run
from a checkout, that folder holds our own code, so neither the driver nor a worker may read it meanwhile.
"""

import contextlib
import importlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_UNPACKED_UNDER = "working_dir_files"
_UNPACK_SECONDS = 120


@contextlib.contextmanager
def own_job_folder() -> Iterator[None]:
    """While open, this process works in, and imports from, a copy that no raylet knows of."""
    shared = Path.cwd()
    if shared.parent.name != _UNPACKED_UNDER:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="elastic-driver-", dir=shared.parent.parent) as scratch:
        own = shutil.copytree(shared, Path(scratch, shared.name), symlinks=True, copy_function=os.link)
        _move(shared, own)
        try:
            yield
        finally:
            with contextlib.suppress(FileNotFoundError):
                _move(own, shared)


def await_unpacking() -> None:
    """Return once the other nodes of this machine have the folder, so that what we start finds it whole."""
    import ray

    from elastic.cluster.runtime import UNCONFINED, on_node

    context = ray.get_runtime_context()
    if not context.runtime_env.get("working_dir"):
        return
    hosts = {one["NodeID"]: one["NodeManagerAddress"] for one in ray.nodes() if one["Alive"]}
    home = context.get_node_id()
    # A node starts a task only once the task's folder is in place.
    nothing = ray.remote(num_cpus=0, **UNCONFINED)(lambda: None)
    calls = [
        nothing.options(label_selector=on_node(node)).remote()
        for node, host in hosts.items()
        if host == hosts.get(home) and node != home
    ]
    for late in ray.wait(calls, num_returns=len(calls), timeout=_UNPACK_SECONDS)[1] if calls else ():
        ray.cancel(late)


def _move(old: Path, new: Path) -> None:
    def moved(entry: str) -> str:
        path = Path(entry).absolute()
        return str(new / path.relative_to(old)) if path.is_relative_to(old) else entry

    sys.path[:] = map(moved, sys.path)
    for module in list(sys.modules.values()):
        # A package looks for its submodules where it was first found.
        if isinstance(path := getattr(module, "__dict__", {}).get("__path__"), list):
            path[:] = map(moved, path)
    importlib.invalidate_caches()
    os.chdir(new)
