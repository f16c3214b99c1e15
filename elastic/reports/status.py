"""The state of a run, worked out from its folder alone."""

from typing import Literal

from pydantic import BaseModel, Field

from elastic.checkpoint.catalog import Catalog
from elastic.reports.attempts import AttemptStatus, Ledger, TimeSpent
from elastic.runs.events import (
    Adopted,
    Amended,
    Amendment,
    AttemptBegan,
    Change,
    Extended,
    Restored,
    Rewound,
    Worker,
)
from elastic.runs.history import History
from elastic.runs.holders import Holder
from elastic.runs.lease import lease_holder, lease_trouble
from elastic.runs.progress import Copying, Straggler, iter_progress, read_initial_score, read_waiting
from elastic.runs.run import Run

__all__ = ["AttemptStatus", "RunStatus", "StatusReader", "TimeSpent", "read_status"]

State = Literal["running", "stopped", "finished", "failed"]


class AmendmentStatus(Amendment):
    data: Change | None = Field(None, exclude=True)


class RunStatus(BaseModel):
    name: str
    location: str
    state: State
    detail: str
    """Why it ended, or what it waits for."""
    step: int
    total_steps: int
    durable_step: int
    """The step of the newest checkpoint."""
    loss: float | None
    lr: float | None = None
    grad_norm: float | None = None
    eval_loss: float | None
    eval_metrics: dict[str, float | None] = {}
    """The task's own, from the same evaluation."""
    initial_eval_loss: float | None = None
    """Of pretrained or imported weights, before the run's first step."""
    initial_eval_metrics: dict[str, float | None] = {}
    best_step: int | None = None
    """That of the checkpoint that `--checkpoint best` means."""
    best_eval_loss: float | None = None
    tokens_per_second: float | None
    mfu: float | None = None
    peak_memory_bytes: int | None = None
    """The most that a worker of the last attempt has held."""
    copying: Copying | None = None
    """How the attempt at work copies its state to memory."""
    seconds_left: float | None
    driver: str | None
    workers: list[Worker]
    """Those at work now."""
    stragglers: list[Straggler] = []
    """The ranks of the last attempt that are slow, or were when it ended."""
    attempts: list[AttemptStatus]
    amendments: list[AmendmentStatus] = []
    """By step. Those past `step` act when the run comes to them again."""
    goodput: float
    """The share of `time` that went into training."""
    time: TimeSpent


def read_status(run: Run) -> RunStatus:
    return StatusReader(run).read()


def stopped_while_preparing(run: Run) -> RunStatus:
    """The status after a driver that was stopped before it took the run, which may not exist yet."""
    stopped = {"state": "stopped", "detail": "stopped by elastic stop while its data was being prepared"}
    if run.record():
        status = read_status(run)
        return status if status.state == "finished" else status.model_copy(update=stopped)
    nothing = dict.fromkeys(["loss", "eval_loss", "tokens_per_second", "seconds_left", "driver"])
    zero = dict.fromkeys(["step", "total_steps", "durable_step", "goodput"], 0)
    place = {"name": run.folder.name, "location": run.location}
    return RunStatus.model_validate(
        {**place, **stopped, **nothing, **zero, "workers": [], "attempts": [], "time": TimeSpent()}
    )


class StatusReader:
    """For those who ask again and again: it reads the records of past attempts once."""

    def __init__(self, run: Run) -> None:
        self.ledger = Ledger()
        self._run = run
        self._unsettled = 0
        """The first attempt whose progress may still change."""

    def read(self) -> RunStatus:
        run = self._run
        record = run.require_record()
        # A driver records the end and then lets go, so in this order a clean end never looks like a death.
        generation = run.newest_generation()
        holder = lease_holder(run, generation)
        catalog = Catalog(run)
        survey = catalog.survey()
        kept = {one.step: one for one in survey.kept}
        latest, best_step = kept[max(kept)] if kept else None, catalog.best_step(survey)
        progress = {
            one.attempt: one.model_copy(update={"notices": []}) for one in iter_progress(run, self._unsettled)
        }
        history = run.history()
        if history.generation > (holder.generation if holder else 0) and not history.ended:
            holder = lease_holder(run)

        state, detail = _state(history, holder)
        if holder and state == "running":
            detail = read_waiting(run, since=holder.acquired) or ""
        if (state == "running" or not history.ended) and (trouble := lease_trouble(run, generation)):
            detail = f"its driver {'cannot' if holder else 'could not'} write to storage: {trouble}"
        durable_step = latest.step if latest else 0
        self.ledger.add_events(history)
        self.ledger.add_progress(progress.values())
        self._unsettled = max(0, history.last_attempt - 1)
        attempts, spent = self.ledger.account(durable_step, running=state == "running")
        total_steps = history.total_steps(record.steps)
        step = durable_step
        if attempts:
            step = max(step, int(min(attempts[-1].end_step, history.horizon(history.last_attempt))))

        training = state == "running" and bool(attempts) and attempts[-1].ended is None
        current = progress.get(history.last_attempt)
        pace = current.seconds_per_step if current and training else None
        restored = history.last(Restored)
        now = current if current and current.step == step else None
        initial = read_initial_score(run)
        scored = next((one for one in (now, latest) if one and one.eval_loss is not None), None)
        return RunStatus(
            name=run.folder.name,
            location=run.location,
            state=state,
            detail=detail,
            step=step,
            total_steps=total_steps,
            durable_step=durable_step,
            loss=now.loss if now else None,
            lr=now.lr if now else None,
            grad_norm=now.grad_norm if now else None,
            initial_eval_loss=initial.eval_loss if initial else None,
            initial_eval_metrics=initial.eval_metrics if initial else {},
            best_step=best_step,
            best_eval_loss=kept[best_step].eval_loss if best_step in kept else None,
            eval_loss=scored.eval_loss if scored else None,
            eval_metrics=scored.eval_metrics if scored else {},
            tokens_per_second=current.tokens_per_second if current and training else None,
            mfu=current.mfu if current and training else None,
            peak_memory_bytes=current.peak_memory_bytes if current else None,
            copying=current.copying if current and training else None,
            seconds_left=pace * max(0, total_steps - step) if pace else None,
            driver=str(holder) if holder and state == "running" else None,
            workers=restored.workers
            if restored and restored.attempt == history.last_attempt and training
            else [],
            stragglers=[one for one in current.stragglers if one.until_step is None] if current else [],
            attempts=attempts,
            amendments=[AmendmentStatus(**one.model_dump(exclude={"data"})) for one in history.course],
            goodput=spent.training / spent.total if spent.total else 0.0,
            time=spent,
        )


def _state(history: History, holder: Holder | None) -> tuple[State, str]:
    ended = history.ended
    resuming = holder is not None and holder.generation > history.ended_generation
    if ended and (ended.state == "finished" or not resuming):
        return ended.state, ended.detail
    if holder:
        return "running", ""
    match history.last(AttemptBegan, Adopted, Amended, Extended, Rewound):
        case Adopted(how=how, source=source):
            return "stopped", f"{how}ed from {source}; train it to go on"
        case Amended(step=step):
            return "stopped", f"amended after step {step}; train again to go on"
        case Extended(steps=steps):
            return "stopped", f"extended to {steps} steps; train again to go on"
        case Rewound(step=step, automatic=False):
            return "stopped", f"rewound to step {step}; train again to go on"
    return "failed", "its driver has gone; train again to go on from the last checkpoint"
