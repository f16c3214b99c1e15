"""A script's `DataLoader` as a pure function: any micro-batch of any epoch, made alone and always alike."""

import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from elastic.errors import DataError
from elastic.seeds import derive_seed
from elastic.training.setup.randomness import seed_generators

Inputs = dict[str, Any]
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DEEPEST_GENERATOR, _MOST_PARTS = 4, 32


def has_index(dataset: object) -> bool:
    is_sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return is_sized and not isinstance(dataset, IterableDataset)


def require_index(dataset: object, name: str) -> None:
    if not has_index(dataset):
        raise DataError(
            f"{name} is a {type(dataset).__name__}, which has no length or no index, so a restart could not "
            "find its place in it. Load it without streaming=True, give the class __len__ and __getitem__, "
            "or train on its files with `elastic train`"
        )
    if not len(dataset):  # type: ignore[arg-type]
        raise DataError(f"{name} is empty")


class Batches:
    def __init__(self, loader: DataLoader, seed: int, name: str, *, trains: bool = False) -> None:
        require_index(loader.dataset, name)
        self.dataset: Any = loader.dataset
        self.name, self._seed = name, seed
        self.follows_epochs = trains and hasattr(self.dataset, "set_epoch")
        self._collate: Callable[[list[Any]], Any] = loader.collate_fn
        self._sampler: Any = loader.batch_sampler
        if not hasattr(self._sampler, "__len__"):
            raise DataError(f"the DataLoader of {name} needs a batch_size, or a batch_sampler with a length")
        self._order: tuple[int, Callable[[int], list[Any]]] | None = None
        self._loaded_in: int | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def indices(self, epoch: int, number: int) -> list[Any]:
        if self._order is None or self._order[0] != epoch:
            if self.follows_epochs:
                _seed(derive_seed(self._seed, "epoch", epoch), self.dataset)
                self.dataset.set_epoch(epoch)
            self._order = epoch, self._shuffle(epoch)
        return self._order[1](number)

    def load(self, epoch: int, number: int) -> Inputs:
        indices = self.indices(epoch, number)
        if self._loaded_in != os.getpid():
            # A collator may make a generator on its first use in each process, too late to be seeded.
            self._loaded_in = os.getpid()
            self._collate(self.rows(indices, epoch, number))
        batch = self._collate(self.rows(indices, epoch, number))
        if not isinstance(batch, Mapping):
            raise DataError(
                f"the collator of {self.name} gave a {type(batch).__name__}, where the model needs a dict of "
                "its arguments"
            )
        return dict(batch)

    def rows(self, indices: Sequence[Any], *key: int | str) -> list[Any]:
        """Whatever the data set, and then the collator, draws at random depends only on `key`."""
        _seed(derive_seed(self._seed, "rows", *key), self.dataset, self._collate)
        if fetch := getattr(self.dataset, "__getitems__", None):
            return fetch(list(indices))
        return [self.dataset[index] for index in indices]

    def _shuffle(self, epoch: int) -> Callable[[int], list[Any]]:
        batches, samples = self._sampler, getattr(self._sampler, "sampler", None)
        if type(batches) is BatchSampler and _is_plain_shuffle(samples):
            # The order that `transformers.Trainer` draws, so that a run can move from it and be compared.
            generator, size = torch.Generator().manual_seed(self._seed + epoch), batches.batch_size
            order = torch.randperm(len(self.dataset), generator=generator)
            return lambda number: order[number * size : (number + 1) * size].tolist()
        _seed(derive_seed(self._seed, "order", epoch), batches)
        for sampler in (batches, samples):
            getattr(sampler, "set_epoch", lambda _: None)(epoch)
        listed = [list(batch) for batch in batches]
        if len(listed) != len(self):
            raise DataError(
                f"the sampler of {self.name} says that it has {len(self):,} batches, and gave "
                f"{len(listed):,} in epoch {epoch + 1}; every epoch must be as long as it says"
            )
        return listed.__getitem__

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_order": None, "_loaded_in": None}


class LoadedAhead:
    """Processes load the batches that will be asked for. A batch is pure, so only the wait changes."""

    def __init__(
        self, batches: Batches, keys: Iterator[tuple[int, int]], workers: int, each: int | None
    ) -> None:
        self._batches, (self._keys, ordered) = batches, tee(keys)
        self._next = next(self._keys)
        by_key: Any = _ByKey(batches)
        loader = DataLoader(
            by_key, None, sampler=ordered, num_workers=workers, collate_fn=_same, prefetch_factor=each
        )
        self._loaded = iter(loader)

    def load(self, epoch: int, number: int) -> Inputs:
        while self._next <= (epoch, number):
            key, self._next, inputs = self._next, next(self._keys), next(self._loaded)
            if key == (epoch, number):
                return inputs
        return self._batches.load(epoch, number)


class _ByKey:
    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __getitem__(self, key: tuple[int, int]) -> Inputs:
        return self._batches.load(*key)


def _same(inputs: Any) -> Any:
    return inputs


def _is_plain_shuffle(sampler: object) -> bool:
    return (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and sampler.num_samples == len(sampler.data_source)
    )


def _seed(seed: int, *holders: object) -> None:
    """The global generators, and any that the holders keep for themselves."""
    seed_generators(seed)
    for number, generator in enumerate(_generators_in(holders, _DEEPEST_GENERATOR + 1)):
        own = derive_seed(seed, number) % 2**32
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


def _generators_in(value: object, depth: int) -> Iterator[Any]:
    if isinstance(value, _GENERATORS):
        yield value
    elif depth and isinstance(value, list | tuple):
        for part in value if len(value) <= _MOST_PARTS else ():
            yield from _generators_in(part, depth - 1)
    elif depth and not isinstance(value, nn.Module | type):
        for part in getattr(value, "__dict__", {}).values():
            yield from _generators_in(part, depth - 1)


@contextmanager
def keeping_generators() -> Iterator[None]:
    """For the script's own process, whose random numbers are its own."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[0] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
