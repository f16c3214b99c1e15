"""Amendments in a drill. The run that they are compared with is given the same ones, at the same steps."""

from elastic.config.schema import RunConfig
from elastic.operations.amend import amend_run
from elastic.runs.events import Amended
from elastic.runs.run import Run
from elastic.training.driver import driving
from elastic.training.setup.job import prepare


def amend(run: Run, first: RunConfig) -> None:
    """Change the rate, the eval sets' size and the batch. A step keeps its number of micro-batches."""
    number, train = len(run.history().course) + 1, first.train
    divisor = 2 if number % 2 and train.micro_batch % 2 == 0 else 1
    values = {
        "optimizer.lr": first.optimizer.lr * 0.8**number,
        "eval.max_samples": (first.eval.max_samples or 0) + number,
        "train.global_batch": train.global_batch // divisor,
        "train.micro_batch": train.micro_batch // divisor,
    }
    amend_run(run, [f"{key}={value}" for key, value in values.items()])


def create_with_course(config: RunConfig, amended: Run) -> None:
    """Make the config's run, with all of the other's amendments still to come."""
    with driving(prepare(config)) as driver:
        driver.run.append(
            Amended(attempt=0, step=0, course=amended.history().course), driver.lease.generation
        )
