"""Before the first step of a task such as `dpo`: have the starting model score every sample."""

from collections.abc import Callable
from functools import partial

from elastic.checkpoint.digest import partial_digest, state_digest
from elastic.data.prepared import PreparedData
from elastic.errors import RestoreMismatchError
from elastic.ranks import Ranks
from elastic.runs.progress import set_waiting
from elastic.runs.run import Run
from elastic.seeds import derive_seed
from elastic.tasks.base import Task
from elastic.training.state import TrainingState
from elastic.training.step.feed import EvalSet, Feed
from elastic.training.step.passes import MicroBatchRunner
from elastic.training.step.reference import BLOCK, Block, ReferenceScores


def score_references(
    task: Task,
    data: PreparedData,
    state: TrainingState,
    runner: MicroBatchRunner,
    ranks: Ranks,
    still_alive: Callable[[], None],
) -> None:
    """Store whichever scores are missing. It overwrites `state`, so restore afterwards."""
    if not task.defines("reference_scores"):
        return
    sets = [*Feed(data, task).references, *(EvalSet(one, task).reference for one in data.eval)]
    missing = ranks.by_leader(lambda: [one.missing() for one in sets])
    if not any(missing):
        return
    state.initialise()
    model, run = _weights_digest(state, ranks), Run(task.config.run_location)
    ranks.by_leader(partial(_check_same_model, task, sets, model))
    for one, numbers in zip(sets, missing, strict=True):
        for number in numbers:
            note = f"the reference model has scored {number * BLOCK:,} of {one.size:,} samples"
            ranks.by_leader(partial(set_waiting, run, note))
            block = Block(model=model, scores=one.score(number, runner, ranks, still_alive))
            ranks.by_leader(partial(one.store, number, block))
    ranks.by_leader(partial(set_waiting, run, None))


def _weights_digest(state: TrainingState, ranks: Ranks) -> str:
    masters = state.engine.masters
    partials = ranks.gather(partial_digest(piece.share(ranks) for piece in masters))
    return state_digest([*partials, derive_seed(0, *state.base.values())], masters, {})


def _check_same_model(task: Task, sets: list[ReferenceScores], model: str) -> None:
    if any(one.scored_by() not in (None, model) for one in sets):
        raise RestoreMismatchError(
            f"more samples need reference scores, but the starting model {task.config.model.name or ''} is "
            "not the one that gave the stored scores; put the original back, or choose another name"
        )
