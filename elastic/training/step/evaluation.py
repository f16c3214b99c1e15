"""The eval loss, which is each term's sum over every sample divided by its count, and the task's metrics."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from elastic.config.validation import nearest
from elastic.data.documents import Sample
from elastic.errors import ConfigError
from elastic.ranks import Ranks
from elastic.tasks.base import Batch, Task
from elastic.training.step.feed import EvalSet
from elastic.training.step.generations import sample_generations
from elastic.training.step.passes import MicroBatchRunner, places_of, share_out

Measured = tuple[str, float, int]
"""A term's name, its sum over one micro-batch, and its count there."""


@dataclass(frozen=True)
class Score:
    loss: float
    by_set: dict[str, float]
    metrics: dict[str, float] = field(default_factory=dict)
    """Over all sets together. Where there are several, `SET/NAME` is that of one."""
    rank_key: float | None = None
    """The value of `eval.metric`, negated if higher is better. None when the loss ranks."""
    generations: list[dict[str, str]] = field(default_factory=list)

    @property
    def for_ranking(self) -> float:
        """Lower is better."""
        return self.loss if self.rank_key is None else self.rank_key

    def as_row(self) -> dict[str, Any]:
        optional = {
            "eval_losses": self.by_set if len(self.by_set) > 1 else None,
            "eval_metrics": self.metrics,
            "generations": self.generations,
        }
        row = {"eval_loss": self.loss} | {name: value for name, value in optional.items() if value}
        return row if self.rank_key is None else row | {"rank_key": self.rank_key}


class Evaluator:
    """Scores samples in eval mode, shared out among the ranks. Every rank gets all the results."""

    def __init__(self, task: Task, runner: MicroBatchRunner, ranks: Ranks) -> None:
        self._task, self._runner, self._ranks = task, runner, ranks

    @classmethod
    def alone(cls, task: Task, model: nn.Module) -> "Evaluator":
        """For a whole model on this CPU."""
        return cls(task, MicroBatchRunner.alone(task, model), Ranks())

    def evaluate(self, sets: Sequence[EvalSet], still_alive: Callable[[], None] = lambda: None) -> Score:
        config, measured, outputs = self._task.config, {}, {}
        for one in sets:
            groups, micro_batch = self._groups(len(one)), config.train.micro_batch
            one.read_ahead(
                group[i] for group in groups for i in places_of(self._ranks, len(group), micro_batch)
            )
            with self._runner.on_each_token(still_alive):
                measured[one.name], mine = self._run(self._task.eval_step, len(one), one.sample, still_alive)
            outputs[one.name] = self._in_order_on_leader(mine)
        loss = total_loss(entry for entries in measured.values() for entry in entries)
        by_set = {name: total_loss(entries) for name, entries in measured.items()}
        metrics = self._ranks.by_leader(partial(self._metrics, outputs))
        check_metric(self._task, list(by_set), metrics)
        with self._runner.on_each_token(still_alive):
            written = sample_generations(self._task, self._runner, self._ranks, sets)
        return Score(loss, by_set, metrics, config.eval.rank_key(by_set, metrics), written)

    def measure(
        self, size: int, sample: Callable[[int], Sample], still_alive: Callable[[], None] = lambda: None
    ) -> list[Measured]:
        """The losses alone."""
        losses = self._task.losses
        return self._run(lambda model, batch: (losses(model, batch), None), size, sample, still_alive)[0]

    def _run(
        self,
        eval_step: Callable[[nn.Module, Batch], tuple[dict[str, Tensor], Any]],
        size: int,
        sample: Callable[[int], Sample],
        still_alive: Callable[[], None],
    ) -> tuple[list[Measured], dict[int, Any]]:
        """Every rank's losses, and this rank's outputs by the number of their micro-batch."""
        task, runner, ranks = self._task, self._runner, self._ranks
        results, outputs = [], {}
        with runner.eval_mode():
            for places in self._groups(size):
                first = places.start // task.config.train.micro_batch
                passes = share_out(task, ranks, places, sample, "eval", first)
                for one in runner.with_whole_step(passes):
                    sums, output = runner.without_graph(eval_step, one)
                    if one.filler:
                        continue
                    results += [(term, sums[term], count) for term, count in one.counts.items()]
                    if output is not None:
                        outputs[first + one.index] = _on_cpu(output)
                still_alive()
        mine = [(term, float(total), count) for term, total, count in results]
        return [entry for theirs in ranks.gather(mine) for entry in theirs], outputs

    def _in_order_on_leader(self, mine: dict[int, Any]) -> list[Any]:
        found = {key: one for theirs in self._ranks.gather_on_leader(mine) for key, one in theirs.items()}
        return [found[key] for key in sorted(found)]

    def _metrics(self, outputs: Mapping[str, list[Any]]) -> dict[str, float]:
        parts = {"": [one for of_set in outputs.values() for one in of_set]}
        if len(outputs) > 1:
            parts |= {f"{name}/": of_set for name, of_set in outputs.items()}
        return {
            f"{prefix}{name}": self._number(name, value)
            for prefix, part in parts.items()
            if part
            for name, value in self._task.metrics(part).items()
        }

    def _number(self, name: str, value: Any) -> float:
        try:
            return float(value)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"metric {name} of task {self._task.config.task.type} must be one number, not {value!r:.80}"
            ) from error

    def _groups(self, size: int) -> list[range]:
        """What the ranks score together: one pass each, or a whole step if the task needs to see one."""
        train = self._task.config.train
        sees_whole_steps = self._task.defines("whole_step")
        group = train.global_batch if sees_whole_steps else train.micro_batch * self._ranks.size
        return [range(start, min(start + group, size)) for start in range(0, size, group)]


def check_metric(task: Task, sets: Sequence[str], names: Collection[str] | None = None) -> None:
    """Refuse an `eval.metric` that is not among `names`, which by default are the task's declared ones."""
    wanted, prefixes = task.config.eval.metric, [f"{one}/" for one in sets if len(sets) > 1]
    if names is None:
        if (declared := task.metric_names()) is None:
            return
        names = [prefix + name for prefix in ["", *prefixes] for name in declared]
    known = [*names, *(f"{prefix}loss" for prefix in prefixes)]
    if wanted is not None and wanted not in known:
        near = nearest(wanted, known)
        found = f"did you mean {near}?" if near else f"it has {', '.join(known) or 'none'}."
        raise ConfigError(
            f"eval.metric: task {task.config.task.type} has no metric {wanted}; {found} "
            "Leave it out to rank by the eval loss"
        )


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True)  # A view would keep, and send, all that it is a view of.
    if isinstance(value, Mapping):
        return {name: _on_cpu(item) for name, item in value.items()}
    return type(value)(map(_on_cpu, value)) if type(value) in (list, tuple) else value


def term_losses(measured: Iterable[Measured]) -> dict[str, float]:
    """Each term's mean. The sums are correctly rounded, so their order does not show."""
    sums, counts = defaultdict(list), Counter[str]()
    for term, total, count in measured:
        sums[term].append(total)
        counts[term] += count
    return {term: exact_sum(sums[term]) / counts[term] for term in sorted(sums) if counts[term]}


def total_loss(measured: Iterable[Measured]) -> float:
    """NaN when there was nothing to score."""
    losses = list(term_losses(measured).values())
    return exact_sum(losses) if losses else math.nan


def exact_sum(values: Sequence[float]) -> float:
    """Correctly rounded, or NaN."""
    return math.fsum(values) if all(map(math.isfinite, values)) else math.nan
