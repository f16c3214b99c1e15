"""Changing a run's course from outside: stop, amend, rewind. Each is recorded in the run's folder."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from elastic.checkpoint.catalog import Catalog, Checkpoint
from elastic.errors import CheckpointError, InputError, TrainingFailedError
from elastic.operations.locate import config_of
from elastic.operations.steering import requests
from elastic.operations.steering.proposal import Proposal, propose
from elastic.operations.steering.settle import Effect, record, settle
from elastic.reports.status import RunStatus, read_status, stopped_while_preparing
from elastic.runs.course import Course
from elastic.runs.events import Rewound
from elastic.runs.lease import EXPIRY, Lease, LeaseWatch, lease_holder
from elastic.runs.preparation import stop_preparing
from elastic.runs.run import Run

if TYPE_CHECKING:
    from elastic.data.prepare import Progress

_LOCAL_PAUSE, _OBJECT_PAUSE = 0.2, 1.0
_TRIES = 4
"""A proposal is made again when another amendment gets in first."""


def stop_run(run: Run, timeout: float | None = None, *, expiry: float = EXPIRY) -> RunStatus:
    """Ask a running run to save and stop, and wait until its driver has let go of it."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    was_preparing = stop_preparing(run.folder, deadline, expiry)
    if was_preparing and not LeaseWatch(run, expiry).may_be_held():
        return stopped_while_preparing(run)
    # A live run reads as failed when its clock is behind or its heartbeat is late, so the lease decides.
    before, lease = read_status(run), LeaseWatch(run, expiry)
    if not lease.may_be_held() or _has_ended(run, lease.generation):
        return read_status(run)
    # A driver that is starting, or taking over, clears what earlier ones were asked; so ask until it ends.
    while lease.may_be_held():
        if not run.stop_requested() and not _has_ended(run, lease.generation):
            run.request_stop()
        if time.monotonic() >= deadline:
            raise TrainingFailedError(
                f"{run.location} has not stopped after {timeout:g} s; the request stands, "
                "and `elastic status` shows when it has"
            )
        time.sleep(_LOCAL_PAUSE if run.folder.local_path else _OBJECT_PAUSE)
    # With no driver left to see it, a request would only stop the next one.
    run.clear_stop()
    status = read_status(run)
    if status.state == "failed" and (before.state == "running" or lease.saw_life):
        raise TrainingFailedError(
            f"{run.location} failed before it could save and stop: {status.detail}. "
            f"It is durable at step {status.durable_step}"
        )
    return status


def _has_ended(run: Run, generation: int) -> bool:
    """Whether the holder of this generation has nothing left to stop."""
    history = run.history()
    return history.ended is not None and (
        history.ended.state == "finished" or history.ended_generation >= generation
    )


def amend_run(
    run: Run,
    overrides: Sequence[str],
    *,
    rewarm: int | None = None,
    dry_run: bool = False,
    progress: "Progress | None" = None,
    on_wait: Callable[[], None] = lambda: None,
) -> Effect:
    """Record `dotted.key=value` changes that act from the next step. A running run saves, and goes on."""
    if not overrides:
        raise InputError("there is nothing to amend; give dotted.key=value, such as optimizer.lr=1e-4")
    for _ in range(_TRIES):
        course, step = Course.of(run.require_record(), run.history()), _present_step(run)
        proposal = propose(run, config_of(run), step, overrides, rewarm=rewarm, progress=progress)
        if not proposal.fits(course, step):
            continue
        effect = settle(proposal, course, step)
        if dry_run or not effect.is_new:
            return effect
        if _ask_driver(run, proposal, on_wait):
            if event := requests.recorded(run, proposal):
                return settle(proposal, course, event.step)
        elif recorded := _record_alone(run, proposal):
            return recorded
    raise TrainingFailedError(f"the driver of {run.location} did not take the amendment; its log says why")


def extend_run(run: Run, steps: int, rewarm: int | None = None, *, dry_run: bool = False) -> Effect:
    """Amend the run to a longer length."""
    total = run.history().total_steps(run.require_record().steps)
    if steps <= total:
        raise InputError(
            f"{run.location} is already {total} steps long; --steps is the new total, so give more than that"
        )
    return amend_run(run, [f"train.steps={steps}"], rewarm=rewarm, dry_run=dry_run)


def _head(run: Run) -> int:
    """An amendment undoes what is past its step, so it may not pass over a checkpoint that can be mended."""
    catalog = Catalog(run)
    survey = catalog.survey()
    return catalog.select("latest").step if survey.lineage or survey.unreadable else 0


def _present_step(run: Run) -> int:
    """A running run will save where it is, which may be hours past its newest checkpoint."""
    return max(_head(run), read_status(run).step) if _has_driver(run) else _head(run)


def _has_driver(run: Run) -> bool:
    holder = lease_holder(run)
    return bool(holder and holder.takes_amendments)


def _ask_driver(run: Run, proposal: Proposal, on_wait: Callable[[], None]) -> bool:
    """Wait for the run's driver to deal with the proposal. False if there is none, or it goes first."""
    lease = LeaseWatch(run)
    if not _has_driver(run):
        return False
    on_wait()
    is_sent = False
    try:
        while lease.may_be_held() and not (is_sent and not requests.is_waiting(run)):
            is_sent = is_sent or requests.submit(run, proposal)
            time.sleep(_LOCAL_PAUSE if run.folder.local_path else _OBJECT_PAUSE)
        return is_sent and (not requests.is_waiting(run) or bool(requests.recorded(run, proposal)))
    finally:
        requests.withdraw(run, proposal)


def _record_alone(run: Run, proposal: Proposal) -> Effect | None:
    """None if the run has moved on since the proposal."""
    with Lease.acquire(run) as lease:
        step = _head(run)
        if not proposal.fits(Course.of(run.require_record(), run.history()), step):
            return None
        return record(run, lease.generation, proposal, step)


def rewind_run(run: Run, to: int | str, skip: Collection[int] = ()) -> tuple[Checkpoint, list[Checkpoint]]:
    """Make a kept checkpoint the head. Returns it, and the later ones, which are set aside and not deleted.

    The steps in `skip` use up their batches, and make no update.
    """
    from elastic.checkpoint.verify import verify

    _rewind_target(run, to, skip)
    with Lease.acquire(run) as lease:
        target = _rewind_target(run, to, skip)
        # Its successors are about to stop being fallbacks.
        verify(target)
        later = [checkpoint for checkpoint in Catalog(run).kept() if checkpoint.step > target.step]
        history = run.history()
        event = Rewound(
            attempt=history.last_attempt, step=target.step, skip=sorted(set(skip)), cause="by hand"
        )
        ran_past = bool(later) or read_status(run).step > target.step
        if ran_past or skip:
            run.append(event, lease.generation)
    return target, later


def _rewind_target(run: Run, to: int | str, skip: Collection[int]) -> Checkpoint:
    try:
        target = Catalog(run).select(to)
    except CheckpointError as error:
        raise InputError(str(error)) from None
    total = run.history().total_steps(run.require_record().steps)
    for step in skip:
        if not target.step < step <= total:
            raise InputError(f"cannot skip step {step}: the run will do steps {target.step + 1} to {total}")
    return target
