"""MLflow. It chooses a run's id itself, so tags say which run is ours and how far it has come."""

import logging
import os
import re
from collections.abc import Sequence
from typing import Any

from elastic.config.changes import flattened
from elastic.reports.status import read_status
from elastic.reports.tracking.append_only import AppendOnlyMirror
from elastic.reports.tracking.rows import GENERATION_COLUMNS, GENERATIONS, generations, scalars
from elastic.runs.metrics import Row

_KEY, _STEP = "elastic.id", "elastic.step"
_ENDS = {"finished": "FINISHED", "stopped": "KILLED"}
_LONGEST_NAME = 250
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Its seven would put off the warning for minutes, and the next sync tries again anyway.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
}


class MlflowMirror(AppendOnlyMirror):
    name = "MLflow"
    rows_at_once = 100
    _client: Any
    _id: str

    def _open(self, key: str, name: str) -> int:
        for variable, value in _SETTINGS.items():
            os.environ.setdefault(variable, value)
        from mlflow import MlflowClient
        from mlflow.entities import Param

        logging.getLogger("mlflow.store").setLevel(logging.WARNING)
        options = self._config.tracking.mlflow
        assert options
        self._client = client = MlflowClient(options.tracking_uri)
        experiment = self._experiment(
            options.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "elastic")
        )
        found = client.search_runs([experiment], f"tags.`{_KEY}` = '{key}'")
        remote = found[0] if found else client.create_run(experiment, tags={_KEY: key}, run_name=name)
        self._id = remote.info.run_id
        client.update_run(self._id, status="RUNNING")
        settings = {_legal(key): value for key, value in flattened(self._settings()) if value is not None}
        # MLflow refuses to change a parameter, so each keeps the first value that it was given.
        new = [Param(key, str(value)) for key, value in settings.items() if key not in remote.data.params]
        client.log_batch(self._id, params=new, synchronous=True)
        return int(remote.data.tags.get(_STEP, 0))

    def _experiment(self, name: str) -> str:
        from mlflow import MlflowException

        try:
            found = self._client.get_experiment_by_name(name)
            return str(found.experiment_id if found else self._client.create_experiment(name))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # The runs of a sweep begin together.
                raise
            return str(self._client.get_experiment_by_name(name).experiment_id)

    def _log(self, rows: Sequence[Row]) -> None:
        from mlflow.entities import Metric, RunTag

        # With the row's own time, a batch that is sent twice is stored once.
        metrics = [
            Metric(_legal(name), value, int(1000 * (row.get("time") or 0)), row["step"])
            for row in rows
            for name, value in scalars(row).items()
        ]
        tags = [RunTag(*tag) for row in rows for tag in self._amendment(row).items()]
        self._client.log_batch(self._id, metrics, tags=tags, synchronous=True)
        self._client.set_tag(self._id, _STEP, rows[-1]["step"], synchronous=True)
        # Artifacts go to another store, which may refuse us for good. That must not hold the metrics back.
        self._step = rows[-1]["step"]
        for row in rows:
            if lines := generations(row):
                table = {"columns": GENERATION_COLUMNS, "data": lines}
                self._client.log_dict(self._id, table, f"{GENERATIONS}/step-{row['step']}.json")

    def _finish(self, *, superseded: bool) -> None:
        end = "KILLED" if superseded else _ENDS.get(read_status(self._run).state, "FAILED")
        self._client.set_terminated(self._id, end)


def _legal(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `pass@1`, or one that is no plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:_LONGEST_NAME]
