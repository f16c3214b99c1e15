"""The scores that the starting model gives each sample, for a task such as `dpo`.

They are stored in the run's folder a block at a time and in order, so an interrupted pass goes on where it
was, and no second model is ever held. A block's micro-batches are the same at any number of workers.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from elastic.data.documents import Sample
from elastic.errors import ConfigError, DamagedRunError
from elastic.ranks import Ranks
from elastic.runs.formats import Stored, parse, problem_in
from elastic.runs.storage import Folder
from elastic.tasks.base import REFERENCE, Task
from elastic.training.step.passes import MicroBatchRunner, share_out

FOLDER = "reference"
BLOCK = 1024
"""Samples to a file. Stored runs depend on it."""
_BLOCKS_CACHED = 4096


class Block(Stored):
    model: str
    """A digest of the weights that gave the scores."""
    scores: list[list[float]]


class ReferenceScores:
    """Those of the samples numbered 0 to `size`, which `sample` makes of the set with this fingerprint."""

    def __init__(self, task: Task, fingerprint: str, size: int, sample: Callable[[int], Sample]) -> None:
        self._task, self._sample, self.size = task, sample, size
        self._root = Folder(task.config.run_location) / FOLDER
        self._folder = self._root / f"{fingerprint}-{size}"
        self._blocks = -(-size // BLOCK) if task.defines("reference_scores") else 0
        self._held: dict[int, np.ndarray] = {}
        self._stored = lru_cache(_BLOCKS_CACHED)(
            lambda number: np.array(self._read(number).scores, np.float32)
        )

    def added_to(self, sample: Sample, index: int) -> Sample:
        """Until the scores are there, as in `elastic check`, the sample stays as it is."""
        if not self._blocks:
            return sample
        number, place = divmod(index, BLOCK)
        try:
            scores = self._held[number] if self._held else self._stored(number)
        except FileNotFoundError:
            if not self.missing():
                raise self._damage(f"{self._folder / _name(number)} is missing") from None
            return sample
        return sample | {REFERENCE: scores[place]}

    def missing(self) -> range:
        """The blocks yet to be scored. Once there are none, it costs one look-up."""
        if not self._blocks or self._folder.exists(_name(self._blocks - 1)):
            return range(0)
        names = {one.name for one in self._folder.list()}
        return range(
            next((n for n in range(self._blocks) if _name(n) not in names), self._blocks), self._blocks
        )

    def score(
        self, number: int, runner: MicroBatchRunner, ranks: Ranks, still_alive: Callable[[], None]
    ) -> list[list[float]]:
        """One block. Every rank calls it, and gets all of it."""
        found = {}
        with runner.eval_mode():
            for places in self._rounds(number, ranks):
                (one,) = share_out(self._task, ranks, places, self._sample, "reference")
                scores = runner.without_graph(self._task.reference_scores, one).float()
                if not one.filler:
                    found[places.start, one.index] = scores.reshape(len(scores), -1).tolist()
                still_alive()
        found = {key: rows for theirs in ranks.gather(found) for key, rows in theirs.items()}
        block = [row for key in sorted(found) for row in found[key]]
        if not np.isfinite(block).all():
            raise ConfigError(
                "the starting model gives a reference score that is not finite; check model.name, "
                "and in fp16 try train.precision: bf16"
            )
        return block

    def store(self, number: int, block: Block) -> None:
        """The first to be written stays, since a step may already have used it."""
        self._folder.create(_name(number), block.to_bytes())

    def hold(self, runner: MicroBatchRunner) -> None:
        """Score them all in this process, and store nothing."""
        for number in range(self._blocks):
            self._held[number] = np.array(self.score(number, runner, Ranks(), lambda: None), np.float32)

    def scored_by(self) -> str | None:
        """The digest of the model that gave the stored scores, if there are any."""
        return self._read(0).model if self._folder.exists(_name(0)) else None

    def _rounds(self, number: int, ranks: Ranks) -> Iterator[range]:
        stop, step = min((number + 1) * BLOCK, self.size), self._task.config.train.micro_batch * ranks.size
        return (range(start, min(start + step, stop)) for start in range(number * BLOCK, stop, step))

    def _read(self, number: int) -> Block:
        try:
            return parse(Block, self._folder.read(_name(number)), self._folder / _name(number))
        except DamagedRunError as error:
            raise self._damage(problem_in(error)) from None

    def _damage(self, problem: str) -> DamagedRunError:
        return DamagedRunError(f"{problem}; delete {self._folder} and train again, to have it scored anew")


def _name(number: int) -> str:
    return f"{number:08d}.json"
