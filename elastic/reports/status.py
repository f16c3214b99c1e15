"""The state of a run, worked out from its folder alone."""

import time
from typing import Literal

from pydantic import BaseModel

from elastic.checkpoint.catalog import Catalog
from elastic.runs.events import (
    AttemptBegan,
    AttemptEnded,
    Extended,
    Reason,
    Restored,
    Rewound,
    RunEnded,
    Worker,
)
from elastic.runs.holders import Holder
from elastic.runs.journal import History
from elastic.runs.lease import lease_holder
from elastic.runs.progress import Progress, read_all_progress, read_waiting
from elastic.runs.run import Run

State = Literal["running", "stopped", "finished", "failed"]


class AttemptStatus(BaseModel):
    attempt: int
    workers: int
    start_step: int
    """The step it restored, or would have."""
    end_step: int
    reason: Reason
    """Why it began."""
    detail: str
    """More on why it began."""
    outcome: str
    """How it ended, where the driver lived to say."""
    began: float
    ended: float | None
    steps_lost: int
    """What this restart cost: steps that the attempt before had done past `start_step`."""
    seconds_lost: float
    """From the last step of the attempt before to this one's first, and the time of the lost steps."""


class TimeSpent(BaseModel):
    """Seconds from the first attempt on, less those for which the run had ended."""

    training: float = 0.0
    """Steps that are still the run."""
    evaluating: float = 0.0
    saving: float = 0.0
    """Only while it held training up."""
    lost: float = 0.0
    """Steps that were undone or done again, at their attempt's mean step time."""
    starting: float = 0.0
    """From the beginning of the first attempt to its first step."""
    recovering: float = 0.0
    """Between one attempt's last step and the next one's first."""
    other: float = 0.0

    @property
    def total(self) -> float:
        return sum(self.model_dump().values())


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
    eval_loss: float | None
    tokens_per_second: float | None
    seconds_left: float | None
    driver: str | None
    workers: list[Worker]
    """Those at work now."""
    attempts: list[AttemptStatus]
    goodput: float | None
    """The share of `time` that went into training."""
    time: TimeSpent


def read_status(run: Run) -> RunStatus:
    record = run.require_record()
    # A driver records the end and then lets go, so in this order a clean end never looks like a death.
    holder = lease_holder(run)
    latest = Catalog(run).latest()
    progress = read_all_progress(run)
    history = run.history()
    if history.generation > (holder.generation if holder else 0) and not history.ended:
        holder = lease_holder(run)

    state, detail = _state(history, holder)
    if holder and state == "running":
        detail = read_waiting(run, since=holder.acquired) or ""
    durable_step = latest.step if latest else 0
    attempts, spent = _account(history, progress, durable_step, running=state == "running")
    total_steps = history.total_steps(record.steps)
    step = durable_step
    if attempts:
        step = max(step, int(min(attempts[-1].end_step, history.horizon(history.last_attempt))))

    training = state == "running" and bool(attempts) and attempts[-1].ended is None
    current = progress.get(history.last_attempt)
    pace = current.seconds_per_step if current and training else None
    restored = [e for e in history.events if isinstance(e, Restored) and e.attempt == history.last_attempt]
    scores = [current.eval_loss if current and current.step == step else None, latest and latest.eval_loss]
    return RunStatus(
        name=run.folder.name,
        location=run.location,
        state=state,
        detail=detail,
        step=step,
        total_steps=total_steps,
        durable_step=durable_step,
        loss=current.loss if current and current.step == step else None,
        eval_loss=next((score for score in scores if isinstance(score, float)), None),
        tokens_per_second=current.tokens_per_second if current and training else None,
        seconds_left=pace * max(0, total_steps - step) if pace else None,
        driver=str(holder) if holder and state == "running" else None,
        workers=restored[-1].workers if restored and training else [],
        attempts=attempts,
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
    match history.events[-1:]:
        case [Extended(steps=steps)]:
            return "stopped", f"extended to {steps} steps; train again to go on"
        case [Rewound(step=step, automatic=False)]:
            return "stopped", f"rewound to step {step}; train again to go on"
    return "failed", "its driver has gone; train again to go on from the last checkpoint"


def _account(
    history: History, progress: dict[int, Progress], durable_step: int, running: bool
) -> tuple[list[AttemptStatus], TimeSpent]:
    """Each attempt with its cost, and where the time went. It reads none of the many rows of metrics."""
    attempts: list[AttemptStatus] = []
    spent = TimeSpent()
    step_time = 0.0
    # The end of the last thing accounted for, or None while the run has ended and its clock is stopped.
    clock: float | None = None
    for began, restored, ended, run_ended in _lives(history):
        own = progress.get(began.attempt)
        before = attempts[-1] if attempts else None
        start_step = restored.step if restored else min(durable_step, before.end_step if before else 0)
        if before and restored:
            # Progress is a moment old when a worker is killed, and a checkpoint may be newer.
            before.end_step = max(before.end_step, start_step)
        steps_lost = before.end_step - start_step if before and restored else 0
        end_step = own.step if own else start_step if restored or not before else before.end_step

        live = running and began.attempt == history.last_attempt and not run_ended
        last_seen = max(event.time for event in (began, restored, own, ended, run_ended) if event)
        last_seen = max(last_seen, time.time()) if live else last_seen
        first_step = own.training_began if own and own.training_began else last_seen
        last_step = own.last_step_ended if own and own.last_step_ended else first_step
        idle = max(0.0, first_step - (began.time if clock is None else clock))
        if before:
            spent.recovering += idle
        else:
            spent.starting += idle
        attempts.append(
            AttemptStatus(
                attempt=began.attempt,
                workers=len(restored.workers) or began.workers if restored else began.workers,
                start_step=start_step,
                end_step=end_step,
                reason=began.reason,
                detail=began.detail,
                outcome=ended.detail if ended else "",
                began=began.time,
                ended=ended.time if ended else None if live else last_seen,
                steps_lost=steps_lost,
                seconds_lost=idle + steps_lost * step_time if before else 0.0,
            )
        )

        if own and own.step > own.start_step:
            step_time = own.step_seconds / (own.step - own.start_step)
            undone = own.step - min(own.step, max(own.start_step, history.horizon(began.attempt)))
            spent.lost += undone * step_time
            spent.training += max(0.0, own.step_seconds - undone * step_time)
            spent.evaluating += own.eval_seconds
            spent.saving += own.save_seconds
            spent.other += max(
                0.0, last_step - first_step - own.step_seconds - own.eval_seconds - own.save_seconds
            )
        clock = None if run_ended else last_step
        if began.attempt == history.last_attempt or run_ended:
            tail = max(0.0, last_seen - last_step)
            spent.recovering += tail if live and ended else 0.0
            spent.other += 0.0 if live and ended else tail
    return attempts, spent


def _lives(
    history: History,
) -> list[tuple[AttemptBegan, Restored | None, AttemptEnded | None, RunEnded | None]]:
    """The events of each attempt, with the end of the run if that came before the next attempt."""
    began: dict[int, AttemptBegan] = {}
    restored: dict[int, Restored] = {}
    ended: dict[int, AttemptEnded] = {}
    run_ended: dict[int, RunEnded] = {}
    for event in history.events:
        if isinstance(event, AttemptBegan):
            began[event.attempt] = event
        elif isinstance(event, Restored):
            restored[event.attempt] = event
        elif isinstance(event, AttemptEnded):
            ended.setdefault(event.attempt, event)
        elif isinstance(event, RunEnded) and began:
            run_ended.setdefault(max(began), event)
    return [(began[n], restored.get(n), ended.get(n), run_ended.get(n)) for n in began]
