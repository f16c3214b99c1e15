"""What the report draws of a run's rows, gathered in one pass and in bounded memory."""

from collections import defaultdict
from collections.abc import Iterable

from elastic.reports.charts import Curve, Point
from elastic.runs.metrics import Row
from elastic.runs.progress import InitialScore

_THROUGHPUT_POINTS = 200


class Curves:
    def __init__(
        self, rows: Iterable[Row], steps: int, marked: Iterable[int] = (), initial: InitialScore | None = None
    ) -> None:
        """`steps` is how many rows there should be, and `marked` are the steps whose own loss is wanted."""
        self.loss, self.rate, self.eval_loss = Curve(), Curve(), Curve()
        self.eval_losses: defaultdict[str, Curve] = defaultdict(Curve)
        self.eval_metrics: defaultdict[str, Curve] = defaultdict(Curve)
        self.generations: list[Row] = []
        """The first and the last of the rows that have some."""
        self.throughput = Throughput(max(1, steps // _THROUGHPUT_POINTS))
        self.tokens = self.peak_memory_bytes = 0
        self._rated_seconds = self._seconds_at_peak = 0.0
        self.loss_at: dict[int, float | None] = dict.fromkeys(marked)
        if initial:
            self.eval_loss.add(initial.step, initial.eval_loss)
        for row in rows:
            self._add(row["step"], row)

    @property
    def mfu(self) -> float | None:
        """Of all steps that have one, each weighed by its time."""
        return self._seconds_at_peak / self._rated_seconds if self._rated_seconds else None

    def _add(self, step: int, row: Row) -> None:
        self.loss.add(step, row.get("loss"))
        self.rate.add(step, row.get("lr"))
        self.tokens += row.get("tokens") or 0
        if row.get("tokens") and row.get("seconds"):
            self.throughput.add(step, row["tokens"], row["seconds"])
        if row.get("mfu") and row.get("seconds"):
            self._rated_seconds += row["seconds"]
            self._seconds_at_peak += row["mfu"] * row["seconds"]
        self.peak_memory_bytes = max(self.peak_memory_bytes, row.get("peak_memory_bytes") or 0)
        if step in self.loss_at:
            self.loss_at[step] = row.get("loss")
        if "eval_loss" in row:
            self.eval_loss.add(step, row["eval_loss"])
            for name, loss in (dict.fromkeys(self.eval_losses) | (row.get("eval_losses") or {})).items():
                self.eval_losses[name].add(step, loss)
        for name, value in (row.get("eval_metrics") or {}).items():
            self.eval_metrics[name].add(step, value)
        if row.get("generations"):
            self.generations[1:] = [row]


class Throughput:
    """Over groups of steps, each as its tokens divided by its time."""

    def __init__(self, steps_per_point: int) -> None:
        self._steps_per_point = steps_per_point
        self._groups: list[tuple[int, float, float]] = []
        self._count = 0

    def add(self, step: int, tokens: float, seconds: float) -> None:
        _, total, time = self._groups.pop() if self._count % self._steps_per_point else (step, 0, 0)
        self._groups.append((step, total + tokens, time + seconds))
        self._count += 1

    @property
    def points(self) -> list[Point]:
        return [(step, total / time) for step, total, time in self._groups]
