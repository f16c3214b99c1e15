"""Tokenising as Ray tasks, one for each shard.

A task commits its own shard, so a lost node costs only those that it had in hand.
"""

import contextlib
import os
import pickle
import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from elastic.cluster.nodes.storage_mark import StorageMark
from elastic.cluster.runtime import UNCONFINED, not_on_nodes, scratch_folder
from elastic.cluster.worker.shipping import Shipment
from elastic.data.shards.stored_set import tokens_folder
from elastic.data.tokenising.workers import DataJob, Results, on_local_cores
from elastic.errors import DataError, ElasticError, StorageError

_MOST_DEATHS = 8
"""Of one shard's task. Lost nodes seldom hit the same shard twice, and lack of memory always does."""
_TASKS_FOR_A_CORE = 2
"""Those that wait keep the cores busy, and make the autoscaler add nodes."""


@dataclass(frozen=True)
class _Unfit:
    """The node cannot do this work."""

    node_id: str
    cause: str


@dataclass(frozen=True)
class ClusterWorkers:
    """The data's `Workers`, on the cluster that this process is connected to."""

    storage: str
    shipment: Shipment
    warn: Callable[[str], None]

    def __call__(self, function: Callable[[Any], Any], jobs: Sequence[DataJob]) -> Results:
        left = deque(range(len(jobs)))
        try:
            pickled = cloudpickle.dumps(function)
        except (pickle.PicklingError, TypeError) as error:
            self.warn(f"the task's encoder cannot be sent to other nodes ({error}), so this one does it all")
        else:
            with self._marked() as mark:
                yield from self._on_nodes(ray.put((self.shipment, mark, pickled)), jobs, left)
        with contextlib.closing(on_local_cores(function, [jobs[place] for place in left])) as results:
            yield from (ended and (left[ended[0]], ended[1]) for ended in results)

    def _on_nodes(self, shared: Any, jobs: Sequence[DataJob], left: deque[int]) -> Results:
        """Takes places from `left`. It returns early, with the rest put back, if no node is fit."""
        running: dict[Any, int] = {}
        deaths, unfit = Counter[int](), dict[str, str]()
        if not _cores(unfit):
            self.warn("the data is waiting for a node with a CPU to join the cluster")
        try:
            while (left or running) and ((cores := _cores(unfit)) or not unfit):
                task = _do.options(label_selector=not_on_nodes(unfit))
                while left and len(running) < max(1, _TASKS_FOR_A_CORE * cores):
                    running[task.remote(shared, jobs[left[0]])] = left[0]
                    left.popleft()
                yield None
                for ended in _ended(list(running)):
                    place = running.pop(ended)
                    try:
                        result = ray.get(ended)
                    except RayTaskError as error:
                        raise error.cause from (None if isinstance(error.cause, ElasticError) else error)
                    except RayError as error:
                        deaths[place] += 1
                        if deaths[place] == _MOST_DEATHS:
                            raise _keeps_dying(error) from None
                        left.appendleft(place)
                        continue
                    if isinstance(result, _Unfit):
                        if result.cause not in unfit.values():
                            self.warn(f"node {result.node_id[:8]} cannot help to tokenise: {result.cause}")
                        unfit[result.node_id] = result.cause
                        left.appendleft(place)
                    else:
                        yield place, result
        finally:
            left.extend(running.values())
            for task in running:
                ray.cancel(task, force=True)

    @contextlib.contextmanager
    def _marked(self) -> Iterator[StorageMark]:
        """A node with a folder of its own at the same path would commit its shards where nobody looks."""
        folder = tokens_folder(self.storage) / f"marks/{secrets.token_hex(8)}"
        mark = StorageMark(folder.location)
        mark.place()
        try:
            yield mark
        finally:
            with contextlib.suppress(StorageError):
                folder.delete_all()


def _cores(unfit: dict[str, str]) -> int:
    nodes = (one for one in ray.nodes() if one["Alive"] and one["NodeID"] not in unfit)
    return int(sum(one["Resources"].get("CPU", 0) for one in nodes))


def _ended(tasks: list[Any]) -> list[Any]:
    """All that have ended, after a short wait for the first."""
    ray.wait(tasks, timeout=1)
    return ray.wait(tasks, num_returns=len(tasks), timeout=0)[0]


def _keeps_dying(error: RayError) -> DataError:
    return DataError(
        f"a task died {_MOST_DEATHS} times on the same part of the data, perhaps for lack of memory "
        f"({str(error).splitlines()[0]}); the same command goes on from the shards that are done"
    )


# Ray's own retries would never give up on a task that runs out of memory.
@ray.remote(num_cpus=1, max_retries=0, **UNCONFINED)
def _do(shared: tuple[Shipment, StorageMark, bytes], job: DataJob) -> Any:
    shipment, mark, pickled = shared
    node_id = ray.get_runtime_context().get_node_id()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The task has one core.
    if not mark.is_visible():
        return _Unfit(node_id, "it does not share the run's storage")
    shipment.unpack(scratch_folder())
    if not job.is_in_reach():
        return _Unfit(node_id, "it does not share the data files; put them in a bucket or on a shared disk")
    try:
        function = _load(pickled)
    except ImportError as error:
        return _Unfit(node_id, f"it cannot load the task's encoder ({error})")
    return function(job)


@lru_cache(maxsize=1)
def _load(pickled: bytes) -> Any:
    """A large tokenizer takes a second to load, so a process keeps the last."""
    return pickle.loads(pickled)
