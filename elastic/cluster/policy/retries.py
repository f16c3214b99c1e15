"""What ended an attempt, and whether to try again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from elastic.config.schema import RunConfig
from elastic.errors import ElasticError, StorageError, TrainingFailedError
from elastic.runs.events import Reason

_LONGEST_BACKOFF_SECONDS = 60

Kind = Literal[
    "final", "memory", "exception", "hub", "storage", "node_lost", "lost", "hang", "ray", "link", "peer"
]
"""In order of how well each explains the others: a `peer` failure only says that another rank has gone."""
_ORDER: tuple[Kind, ...] = get_args(Kind)
OF_MACHINES: tuple[Kind, ...] = ("lost", "node_lost", "peer", "link", "ray", "hang")
"""Those that a machine which vanishes can cause."""
_REASONS: dict[Kind, Reason] = {
    "lost": "worker_lost",
    "peer": "worker_lost",
    "node_lost": "node_lost",
    "hang": "hang",
}


@dataclass(frozen=True)
class Failure:
    kind: Kind
    detail: str
    """One line."""
    rank: int | None = None
    step: int | None = None
    origin: str = ""
    """An exception's type, and the line that raised it."""
    traceback: str = ""
    error: ElasticError | None = None
    """For `final`: what the driver raises in its turn."""
    node_id: str | None = None
    """The node that may be to blame."""

    @property
    def reason(self) -> Reason:
        return _REASONS.get(self.kind, "error")


def root_cause(failures: Iterable[Failure]) -> Failure:
    return min(failures, key=lambda failure: (_ORDER.index(failure.kind), failure.rank or 0))


def backoff(failures: int) -> float:
    """The seconds to wait after this many failures in a row."""
    return min(2.0 ** min(failures - 1, 16), _LONGEST_BACKOFF_SECONDS) if failures else 0.0


class Retries:
    """The failure budget. It refills whenever the run moves forward."""

    def __init__(self, config: RunConfig, durable_step: int) -> None:
        self._config = config
        self._durable_step = self._recovered_step = durable_step
        self._since_progress: list[Failure] = []
        self._hub_outages = 0

    def note_progress(self, durable_step: int) -> bool:
        """Whether the run has moved."""
        if durable_step <= self._durable_step:
            return False
        self._durable_step = durable_step
        self._since_progress.clear()
        return True

    def note_recovery(self, step: int) -> bool:
        """An attempt went on from this step, saved or not. That excuses only the failures of machines."""
        if step <= max(self._recovered_step, self._durable_step):
            return False
        self._recovered_step = step
        self._since_progress = [one for one in self._since_progress if one.kind not in OF_MACHINES]
        return True

    def note_rollback(self, durable_step: int) -> None:
        """The run went back on purpose, so the ground it covers next is new."""
        self._durable_step = self._recovered_step = durable_step
        self._since_progress.clear()

    def note_config(self, config: RunConfig) -> None:
        """Failures under an earlier config say little of an amended one."""
        if config != self._config:
            self._config = config
            self._since_progress.clear()

    def is_short_of_memory(self, failure: Failure) -> bool:
        """Whether the failure shows that another try with the same config would not fit either."""
        earlier = self._since_progress
        spent = len(earlier) >= self._config.cluster.max_failures
        return failure.kind == "memory" and (spent or any(one.kind == "memory" for one in earlier))

    def judge(self, failure: Failure, *, avoidable: bool = False) -> float | ElasticError:
        """The seconds to wait before the next attempt, or the error that ends the run.

        `avoidable` says that the run could go on without the failure's node.
        """
        if failure.kind == "hub":  # Nothing is wrong with the run, and the Hub comes back.
            self._hub_outages += 1
            return backoff(self._hub_outages)
        self._hub_outages = 0
        earlier, is_short_of_memory = list(self._since_progress), self.is_short_of_memory(failure)
        self._since_progress.append(failure)
        if failure.error:
            return failure.error
        spent = len(earlier) >= self._config.cluster.max_failures
        if is_short_of_memory:
            return TrainingFailedError(f"{failure.detail}\n{memory_advice(self._config)}")
        repeats = [one for one in earlier if failure.kind == "exception" and _is_repeat(failure, one)]
        # A broken GPU raises as faithfully as a bug does, but only a bug follows the run to another node.
        if any(not avoidable or one.node_id != failure.node_id for one in repeats):
            return TrainingFailedError(
                f"{failure.detail}\nIt happened again at that step, so another try would not help. "
                f"Fix it and run the same command.\n\n{failure.traceback}".rstrip()
            )
        if spent:
            return self._give_up(failure)
        # Most failures are single, and a spare may be waiting: the first retry is immediate.
        return backoff(len(earlier) + (failure.kind == "storage"))

    def _give_up(self, last: Failure) -> ElasticError:
        count = len(self._since_progress)
        message = (
            f"{last.detail}\nThat is {count} failure{'s' * (count > 1)} with no new checkpoint, and "
            f"cluster.max_failures is {self._config.cluster.max_failures}. "
            "The same command goes on from storage."
        )
        if last.kind == "storage":
            return StorageError(message)
        if all(one.kind == "lost" for one in self._since_progress):
            message += (
                f"\nWorkers that die with no message may be out of memory. {memory_advice(self._config)}"
            )
        return TrainingFailedError(f"{message}\n\n{last.traceback}".rstrip())


def _is_repeat(one: Failure, other: Failure) -> bool:
    return (one.kind, one.origin, one.step) == (other.kind, other.origin, other.step)


def memory_advice(config: RunConfig) -> str:
    """The settings that would lower a worker's memory, and are not yet set."""
    free = []
    if not config.train.activation_checkpointing:
        free.append("set train.activation_checkpointing=true")
    if config.zero_stage < 3 and config.optimizer.type != "adafactor":
        free.append(f"raise deepspeed.zero_optimization.stage (now {config.zero_stage})")
    free.append(f"raise cluster.min_workers (now {config.cluster.min_workers}) to shard over more workers")
    anew = []
    if config.train.micro_batch > 1:
        anew.append(f"lower train.micro_batch (now {config.train.micro_batch})")
    if config.train.precision == "fp32":
        anew.append("set train.precision=bf16")
    anew.append(f"lower data.seq_len (now {config.data.seq_len})")
    return (
        f"To need less memory: {', or '.join(free)}. With `elastic amend` you can also {', or '.join(anew)}."
    )
