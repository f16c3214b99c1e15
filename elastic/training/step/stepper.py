"""One optimizer step. All that the ranks must tell each other rides on one all-reduce."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from elastic.errors import ConfigError
from elastic.ranks import Ranks
from elastic.tasks.base import Batch, Task
from elastic.training.engine.accumulation import Forward
from elastic.training.optim.optimizers import Magnitudes
from elastic.training.setup.device import peak_memory
from elastic.training.state import TrainingState
from elastic.training.step.evaluation import exact_sum
from elastic.training.step.passes import MicroBatchRunner, Pass
from elastic.training.step.prefetch import Prefetcher, StepInput
from elastic.training.step.shared_buffers import SharedBuffers

Flags = Callable[[], Sequence[bool]]
"""Read late in the step."""
Watch = Callable[[Pass, Forward], AbstractContextManager[Forward]]
"""Entered for each pass, forward and backward. It gives the forward pass to run."""


@dataclass(frozen=True)
class StepResult:
    flags: list[bool]
    """Each flag that any rank raised."""
    loss: float = math.nan
    losses: dict[str, float] | None = None
    tokens: int = 0
    grad_norm: float = math.nan
    updated: bool = False
    scale_overflow: bool = False
    """The update was skipped only because fp16's loss scale was too high."""
    source: int | None = None
    """The training set of all its samples, if they share one."""
    peak_memory: int | None = None
    """The most bytes that any worker's device has held in this attempt."""
    efforts: np.ndarray | None = None
    """Each rank's `Effort`."""
    audited: bool = False


@dataclass(frozen=True)
class Work:
    """One rank's passes of a step, and what is known of the whole step before they run."""

    step: int
    passes: list[Pass]
    counts: dict[str, int]
    tokens: int
    source: int | None


@dataclass(frozen=True)
class StepSum:
    """A step up to its update."""

    result: StepResult
    losses: np.ndarray
    """Each term's sum, by micro-batch."""
    gradients: list[Tensor]
    magnitudes: Magnitudes

    @property
    def is_finite(self) -> bool:
        # A step with nothing to score has no loss, and a gradient of zero.
        has_sound_loss = math.isfinite(self.result.loss) or not self.result.losses
        return math.isfinite(self.magnitudes.gradient_norm) and has_sound_loss


def _unwatched(_one: Pass, forward: Forward) -> AbstractContextManager[Forward]:
    return nullcontext(forward)


class Stepper:
    def __init__(
        self,
        task: Task,
        state: TrainingState,
        runner: MicroBatchRunner,
        inputs: Prefetcher,
        ranks: Ranks,
        before_update: Callable[[], None],
    ) -> None:
        self._task, self._state, self._runner, self._inputs, self._ranks = task, state, runner, inputs, ranks
        self._config, self._before_update = task.config, before_update
        self._buffers = SharedBuffers(state.model, ranks, self._config.train.exact)
        self._counted: dict[int, np.ndarray] = {}
        """The counts of the next step, which rode on the all-reduce of this one."""

    @property
    def loss_scale(self) -> float | None:
        """In fp16, the scale that the next step will use."""
        return self._state.scaler.scale if self._state.scaler.enabled else None

    def run(self, step: int, lr: float, flags: Flags) -> StepResult:
        return self.apply(self.sum(self.prepare(step), flags), lr)

    def prepare(self, step: int) -> Work:
        mine = self._inputs.take(step)
        counts, tokens = self._count(step, mine)
        self._buffers.watch()
        return Work(step, self._runner.with_whole_step(mine.passes), counts, tokens, mine.source)

    def sum(self, work: Work, flags: Flags, watch: Watch = _unwatched) -> StepSum:
        """Run the passes, and sum their gradients over the ranks. Then `apply` that, or `discard` it."""
        engine, optimizer, step = self._state.engine, self._state.optimizer, work.step
        with engine.stopwatch.timing(sum(one.tokens for one in work.passes)):
            sums = self._accumulate(work.passes, work.counts, watch)
        gradients, mark = engine.accumulator.gradients(), engine.accumulator.signature()
        shared = self._ranks.tally(
            {
                "losses": sums,
                "squares": optimizer.measure(gradients),
                "buffers": self._buffers.changed(),
                "marks": torch.tensor([mark, mark**2]),
                "next": self._next_counts([*work.counts]),
                "by_rank": self._in_own_row([peak_memory(self._ranks.device), *engine.stopwatch.effort]),
                "flags": torch.tensor(flags()),
            }
        )
        self._check_same_parameters(step, *map(int, shared["marks"]))
        self._counted = {} if shared["next"][0] else {step + 1: shared["next"][1:]}
        if shared["buffers"]:
            self._buffers.follow_leader()
        columns = zip(work.counts.items(), shared["losses"].T.tolist(), strict=True)
        losses = {term: exact_sum(column) / count for (term, count), column in columns if count}
        result = StepResult(
            flags=(shared["flags"] > 0).tolist(),
            loss=exact_sum(list(losses.values())) if losses else math.nan,
            losses=losses,
            tokens=work.tokens,
            source=work.source,
            peak_memory=int(shared["by_rank"][:, 0].max()),
            efforts=shared["by_rank"][:, 1:],
        )
        return StepSum(result, shared["losses"], gradients, optimizer.magnitudes(shared["squares"]))

    def apply(self, summed: StepSum, lr: float) -> StepResult:
        """Clip and apply the gradient, unless it is not finite: every rank sees the same norm."""
        state, accumulator, result = self._state, self._state.engine.accumulator, summed.result
        scale = accumulator.gain / state.scaler.scale
        norm, sound = scale * summed.magnitudes.gradient_norm, summed.is_finite
        self._before_update()
        if sound:
            clip = self._config.optimizer.clip
            scale *= min(1.0, clip / (norm + 1e-6)) if clip else 1.0
            state.optimizer.step(summed.gradients, scale, lr, summed.magnitudes)
        accumulator.finish()
        scale_overflow = not sound and math.isfinite(result.loss) and state.scaler.can_shrink
        state.scaler.observe(overflow=not sound)
        return replace(result, grad_norm=norm, updated=sound, scale_overflow=scale_overflow)

    def discard(self) -> None:
        """Leave the model as it was before the last `sum`."""
        self._state.engine.accumulator.discard()
        self._buffers.undo()

    def rehearse(self, passes: list[Pass], counts: dict[str, int], watch: Watch) -> None:
        """Run any passes forward and backward, as many on each rank, and keep nothing of them."""
        self._buffers.watch()
        self._accumulate(passes, counts, watch)
        self._state.engine.accumulator.gradients()
        self.discard()

    def skip(self, flags: Flags) -> StepResult:
        """A step whose batch the run has decided not to train on."""
        return StepResult((self._ranks.tally({"flags": torch.tensor(flags())})["flags"] > 0).tolist())

    def _count(self, step: int, mine: StepInput) -> tuple[dict[str, int], int]:
        """Each term's count over the whole step, and the step's input tokens."""
        counted = self._counted.get(step)
        if counted is None:  # The attempt has just begun, or the step before was skipped.
            counted = self._ranks.tally({"counts": torch.tensor(mine.counts())})["counts"]
        *totals, tokens = map(int, counted)
        return dict(zip(mine.terms, totals, strict=True)), tokens

    def _next_counts(self, terms: list[str]) -> Tensor:
        """A flag that the next step must count for itself, and then this rank's counts for it."""
        ahead = self._inputs.peek()
        return torch.tensor(
            [0, *ahead.counts()] if ahead and ahead.terms == terms else [1] * (len(terms) + 2)
        )

    def _in_own_row(self, values: Sequence[float]) -> Tensor:
        rows = np.zeros((self._ranks.size, len(values)))
        rows[self._ranks.rank] = values
        return torch.from_numpy(rows)

    def _check_same_parameters(self, step: int, marks: int, squares: int) -> None:
        if marks**2 != self._ranks.size * squares:  # They are equal only if every rank's mark is.
            raise ConfigError(
                f"at step {step} the ranks used different parameters, which ZeRO cannot reduce; give the "
                "task `skips_parameters = True`, or use ZeRO stage 0"
            )

    def _accumulate(self, passes: list[Pass], counts: dict[str, int], watch: Watch) -> Tensor:
        """Run every pass forward and backward. Returns each term's sum, by micro-batch."""
        micro_batches, ranks = self._config.train.micro_batches, self._ranks
        # Each micro-batch has a row of its own, so the all-reduce only ever adds zeros to it.
        table = torch.zeros(micro_batches, len(counts), dtype=torch.float64, device=ranks.device)

        def objective(one: Pass, batch: Batch, model: nn.Module) -> Tensor:
            losses = self._task.step_losses(model, batch, counts)
            if losses.keys() != counts.keys():
                raise ConfigError(f"the task counts {sorted(counts)} but gives losses for {sorted(losses)}")
            if not one.filler:
                table[one.index] = torch.stack([losses[term].detach().double() for term in counts])
            scale = 0.0 if one.filler else self._state.scaler.scale
            return torch.stack([losses[t].float() * (scale / max(n, 1)) for t, n in counts.items()]).sum()

        def forward(one: Pass, batch: Batch, call: Callable[..., Any]) -> Tensor:
            return call(partial(objective, one, batch))

        for number, one in enumerate(passes):
            with self._runner.running(one) as batch, watch(one, partial(forward, one, batch)) as watched:
                live = min(ranks.size, micro_batches - number * ranks.size)
                self._state.engine.accumulator.add(watched, live, one is passes[-1])
        return table
