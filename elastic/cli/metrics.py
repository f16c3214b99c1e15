"""`elastic metrics`."""

from elastic.cli.arguments import RunLocation, open_run
from elastic.cli.output import print_json


def metrics(location: RunLocation) -> None:
    """Print the run's metrics as JSON Lines, one row a step."""
    from elastic.runs.metrics import iter_metrics

    for row in iter_metrics(open_run(location)):
        print_json(row, indent=None)
