"""The samples that a run trains on and is scored on."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from elastic.data.ahead import READERS
from elastic.data.documents import Sample
from elastic.data.order.remix import plan_of
from elastic.data.plan import SampleRef
from elastic.data.prepared import PreparedData, PreparedSet
from elastic.seeds import derive_seed
from elastic.tasks.base import Task
from elastic.training.step.reference import ReferenceScores

K = TypeVar("K", bound=Hashable)

_SAMPLES_AHEAD = 4 * READERS


class _Prefetcher(Generic[K]):
    """Makes samples on threads before they are asked for. A sample is pure, so only the wait changes."""

    def __init__(self, make: Callable[[K], Sample]) -> None:
        self._make = make
        self._pool = ThreadPoolExecutor(READERS, "elastic-samples")
        self._started: dict[K, Future[Sample]] = {}

    def expect(self, keys: Iterable[K]) -> None:
        """Start on these, in order, and drop any others."""
        before, self._started = self._started, {}
        for key in dict.fromkeys(keys):
            self._started[key] = before.pop(key) if key in before else self._pool.submit(self._make, key)
        for unwanted in before.values():
            unwanted.cancel()

    def take(self, key: K) -> Sample:
        started = self._started.pop(key, None)
        return started.result() if started else self._make(key)


class Feed:
    """The training samples, and the order that they come in."""

    def __init__(self, data: PreparedData, task: Task) -> None:
        self._seed = task.config.seed
        self.stores = [one.open() for one in data.train]
        self.views = [task.samples(store, training=True) for store in self.stores]
        self.plan = plan_of(task.config, data, [len(view) for view in self.views])
        self.references = [
            ReferenceScores(task, one.fingerprint, len(self.views[source]), partial(self._of_set, source))
            for source, one in enumerate(data.train)
        ]
        self._is_remote = any(store.is_remote for store in self.stores)
        self._prefetcher = _Prefetcher(self._make)
        self._planned: dict[tuple[int, tuple[int, ...]], list[SampleRef]] = {}

    def refs(self, step: int, places: Sequence[int]) -> list[SampleRef]:
        """The samples at these places of the step's global batch. The others are not planned.

        From a bucket, it starts to read them, and those at the same places of the next steps.
        """
        if not self._is_remote or not places:
            return self.plan.step(step, places)
        last = step + math.ceil(_SAMPLES_AHEAD / len(places))
        wanted = [(one, tuple(places)) for one in range(step, last + 1)]
        self._planned = {key: self._planned.get(key) or self.plan.step(*key) for key in wanted}
        self._prefetcher.expect(ref for refs in self._planned.values() for ref in refs)
        return self._planned[wanted[0]]

    def sample(self, ref: SampleRef) -> Sample:
        return self._prefetcher.take(ref)

    def _make(self, ref: SampleRef) -> Sample:
        return self.references[ref.source].added_to(self._of_set(ref.source, ref.index, ref.epoch), ref.index)

    def _of_set(self, source: int, index: int, epoch: int = 0) -> Sample:
        rng = np.random.default_rng(derive_seed(self._seed, "sample", source, epoch, index))
        return self.views[source].sample(index, rng)


class EvalSet:
    """One eval set. Its samples are masked alike at every evaluation."""

    def __init__(self, prepared: PreparedSet, task: Task) -> None:
        self.name, self._seed = prepared.name, task.config.seed
        self._store = prepared.open()
        self._view = task.samples(self._store, training=False)
        self._size = min(len(self._view), task.config.eval.max_samples or len(self._view))
        self._prefetcher = _Prefetcher(self._make)
        self.reference = ReferenceScores(task, prepared.fingerprint, self._size, self._of_set)
        self._coming: deque[int] = deque()

    def __len__(self) -> int:
        return self._size

    @property
    def left_out(self) -> int:
        """The samples that `eval.max_samples` keeps from being scored."""
        return len(self._view) - self._size

    def read_ahead(self, places: Iterable[int]) -> None:
        """Say which samples will be asked for, in order, so that those in a bucket are read early."""
        self._coming = deque(places if self._store.is_remote else ())

    def sample(self, place: int) -> Sample:
        if self._coming and self._coming[0] == place:
            self._prefetcher.expect(islice(self._coming, _SAMPLES_AHEAD))
            self._coming.popleft()
        return self._prefetcher.take(place)

    def _make(self, place: int) -> Sample:
        return self.reference.added_to(self._of_set(place), place)

    def _of_set(self, place: int) -> Sample:
        index = place * len(self._view) // self._size
        return self._view.sample(index, np.random.default_rng(derive_seed(self._seed, "eval", index)))
