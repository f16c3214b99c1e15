"""Sharing micro-batches out among ranks, so that the result does not depend on how many there are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from elastic.data.documents import Sample
from elastic.ranks import Ranks, to_device
from elastic.seeds import derive_seed
from elastic.tasks.base import Batch, Task
from elastic.training.setup.model import persistent_buffers
from elastic.training.setup.randomness import seed_generators

T = TypeVar("T")


@dataclass(frozen=True)
class Pass:
    """One forward pass of one rank."""

    index: int
    """Which micro-batch it runs."""
    batch: Batch
    counts: dict[str, int]
    seed: int
    filler: bool
    """It counts for nothing, and runs only to keep the ranks' collectives aligned."""

    @property
    def tokens(self) -> int:
        """Of its input, with the padding."""
        return self.batch.get("input_ids", next(iter(self.batch.values()))).numel()


def map_tensors(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """A script's collator may give other things too."""
    return {name: change(field) if isinstance(field, Tensor) else field for name, field in batch.items()}


def places_of(ranks: Ranks, items: int, micro_batch: int) -> list[int]:
    """Which of that many items `share_out` gives to this rank, in order."""
    starts = range(ranks.rank * micro_batch, items, ranks.size * micro_batch)
    return [place for start in starts for place in range(start, min(start + micro_batch, items))]


def share_out(
    task: Task,
    ranks: Ranks,
    items: Sequence[T],
    sample: Callable[[T], Sample],
    key: int | str,
    first: int = 0,
    size: int | None = None,
) -> list[Pass]:
    """This rank's passes over the items. Micro-batch `k` goes to rank `k % size`, in pass `k // size`.

    Its seed is keyed by `key` and `first + k`. It has `size` items, by default `train.micro_batch`.
    """
    size = size or task.config.train.micro_batch
    count = -(-len(items) // size)

    def build(index: int) -> Pass:
        batch = task.collate([sample(item) for item in items[index * size : (index + 1) * size]])
        seed = derive_seed(task.config.seed, "dropout", key, first + index)
        return Pass(index, batch, task.counts(batch), seed, task.is_filler(batch))

    passes = [build(index) for index in range(ranks.rank, count, ranks.size)]
    if len(passes) < -(-count // ranks.size):
        # A true copy of a real pass, so that it is not finite only when the step is not finite anyway.
        passes.append(replace(passes[0] if passes else build(0), filler=True))
    return passes


class MicroBatchRunner:
    """Runs passes through a model. `call(function)` must return `function(model)`."""

    def __init__(
        self, task: Task, model: nn.Module, call: Callable[..., Any], ranks: Ranks, device: torch.device
    ) -> None:
        self._task, self.model, self._ranks = task, model, ranks
        self._call, self.device = call, device
        self._buffers = list(persistent_buffers(model))

    @classmethod
    def alone(cls, task: Task, model: nn.Module) -> "MicroBatchRunner":
        """For a whole model on this CPU."""
        return cls(task, model, lambda function: function(model), Ranks(), torch.device("cpu"))

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        yield
        self.model.train(was_training)

    def on_each_token(self, call: Callable[[], None]) -> AbstractContextManager[Any]:
        """Generating is many forward passes, which together could be taken for a hang."""
        head = getattr(self.model, "get_output_embeddings", lambda: None)()
        return nullcontext() if head is None else head.register_forward_hook(lambda *_: call())

    @contextmanager
    def running(self, one: Pass) -> Iterator[Batch]:
        """The batch on the device, under its own dropout seed. A filler's effect on buffers is undone."""
        before = {name: self.model.get_buffer(name).clone() for name in self._buffers if one.filler}
        seed_generators(one.seed)
        yield map_tensors(one.batch, partial(to_device, device=self.device))
        for name, value in before.items():
            self.model.get_buffer(name).data.copy_(value)

    def without_graph(self, function: Callable[[nn.Module, Batch], T], one: Pass) -> T:
        with torch.no_grad(), self.running(one) as batch:
            return self._call(lambda model: function(model, batch))

    def with_whole_step(self, passes: list[Pass]) -> list[Pass]:
        """The passes, with whatever the task adds to them after seeing the whole step."""
        extras = self._task.whole_step(partial(self._gather, passes))
        return passes if extras is None else [replace(p, batch=p.batch | extras[p.index]) for p in passes]

    def _gather(self, passes: list[Pass], function: Callable[[nn.Module, Batch], Tensor]) -> list[Tensor]:
        results = [(one, self.without_graph(function, one)) for one in passes]
        mine = {one.index: result.cpu().clone() for one, result in results if not one.filler}
        found = {index: result for theirs in self._ranks.gather(mine) for index, result in theirs.items()}
        return [to_device(found[index], self.device) for index in range(len(found))]
