"""Scoring weights that were trained elsewhere, so that the run's own scores have something to beat."""

from collections.abc import Callable

from elastic.reports import units
from elastic.runs.progress import write_initial_score
from elastic.runs.recorder import Recorder
from elastic.runs.run import Run
from elastic.training.step.evaluation import Score


def score_start(
    evaluate: Callable[[Callable[[], None]], Score | None],
    still_alive: Callable[[], None],
    run: Run,
    step: int,
    recorder: Recorder | None,
) -> None:
    """It is no row and no checkpoint, so it never competes for best."""
    still_alive()
    if (score := evaluate(still_alive)) and recorder:
        write_initial_score(run, step, score.loss, score.metrics)
        recorder.notice(f"eval loss {units.loss(score.loss)} before the first step")
