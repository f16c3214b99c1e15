"""Only the holder of the lease writes to the journal, so a proposal for a running run waits in a file."""

import logging
from contextlib import suppress

from elastic.errors import DamagedRunError, InputError, NewerFormatError
from elastic.operations.steering.proposal import Proposal
from elastic.operations.steering.settle import record
from elastic.runs.course import Course
from elastic.runs.events import Amended
from elastic.runs.formats import parse
from elastic.runs.run import Run

_REQUEST = "amendment.json"
_log = logging.getLogger(__name__)


def submit(run: Run, proposal: Proposal) -> bool:
    """False if another is waiting."""
    return run.folder.create(_REQUEST, proposal.to_bytes())


def is_waiting(run: Run) -> bool:
    return run.folder.exists(_REQUEST)


def withdraw(run: Run, proposal: Proposal) -> None:
    with suppress(FileNotFoundError):
        if run.folder.read(_REQUEST) == proposal.to_bytes():
            run.folder.delete(_REQUEST)


def recorded(run: Run, proposal: Proposal) -> Amended | None:
    return next((one for one in run.history().revisions if one.proposal == proposal.id), None)


def serve(run: Run, generation: int, step: int) -> None:
    """Record the proposal that waits, if there is one. Whoever sent one that no longer fits sends another."""
    try:
        proposal = parse(Proposal, run.folder.read(_REQUEST), run.folder / _REQUEST)
        if proposal.fits(Course.of(run.require_record(), run.history()), step):
            record(run, generation, proposal, step)
        elif not recorded(run, proposal):
            raise InputError("the run's course has changed since it was checked")
    except FileNotFoundError:
        return
    except (InputError, DamagedRunError, NewerFormatError) as error:
        (run.warn or _log.warning)(f"an amendment was asked for, and is not made: {error}")
    run.folder.delete(_REQUEST)
