"""A step's micro-batches, built by a thread while the step before it trains."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from elastic.ranks import Ranks
from elastic.tasks.base import Task
from elastic.training.step.feed import Feed
from elastic.training.step.passes import Pass, map_tensors, places_of, share_out


@dataclass(frozen=True)
class StepInput:
    """One rank's part of a step."""

    passes: list[Pass]
    source: int | None
    """The training set of all the step's samples, if they share one."""

    @property
    def terms(self) -> list[str]:
        return sorted(self.passes[0].counts)

    def counts(self) -> list[int]:
        """This rank's count for each term, and then its input tokens."""
        real = [one for one in self.passes if not one.filler]
        return [
            *(sum(one.counts[term] for one in real) for term in self.terms),
            sum(one.tokens for one in real),
        ]


class Prefetcher:
    def __init__(self, task: Task, feed: Feed, ranks: Ranks, device: torch.device) -> None:
        self._task, self._feed, self._ranks, self._device = task, feed, ranks, device
        self._thread = ThreadPoolExecutor(1, "elastic-prefetch")
        self._ahead: dict[int, Future[StepInput]] = {}

    def take(self, step: int) -> StepInput:
        """It also begins on the step after."""
        taken = (self._ahead.get(step) or self._begin(step)).result()
        self._ahead = {step + 1: self._begin(step + 1)}
        return taken

    def peek(self) -> StepInput | None:
        """The step after the one taken. None if it failed: that is raised only if the run gets there."""
        (ahead,) = self._ahead.values()
        return None if ahead.exception() else ahead.result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _begin(self, step: int) -> Future[StepInput]:
        if not self._task.collates_with_global_generators:
            return self._thread.submit(self._load, step)
        loaded = Future[StepInput]()
        try:
            loaded.set_result(self._load(step))
        except Exception as error:
            loaded.set_exception(error)
        return loaded

    def _load(self, step: int) -> StepInput:
        feed, train = self._feed, self._task.config.train
        places = places_of(self._ranks, train.global_batch, train.micro_batch)
        refs = dict(zip(places, feed.refs(step, places), strict=True))
        batch = range(train.global_batch)
        passes = share_out(self._task, self._ranks, batch, lambda place: feed.sample(refs[place]), step)
        return StepInput(list(map(self._pinned, passes)), feed.plan.source_of(step))

    def _pinned(self, one: Pass) -> Pass:
        if self._device.type != "cuda":
            return one
        # This thread's own device would be the first GPU, where pinning would open a context.
        with torch.cuda.device(self._device):
            return replace(one, batch=map_tensors(one.batch, torch.Tensor.pin_memory))
