"""The MLflow mirror, read back with MLflow's own client from a real database."""

import json
import math
import os

import pytest

from elastic.errors import ConfigError
from elastic.reports.tracking import Trackers
from elastic.reports.tracking.mlflow import MlflowMirror
from elastic.runs.events import Amended, Rewound, RunEnded
from tests.support.configs import minimal_config
from tests.support.records import attempt, held_run, record_steps

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    import mlflow

    return mlflow.MlflowClient(f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db")


@pytest.fixture
def config(client, tmp_path):
    mlflow = {"tracking_uri": client.tracking_uri, "experiment": tmp_path.name}
    return minimal_config(storage=str(tmp_path), tracking={"mlflow": mlflow, "tensorboard": False})


def runs_of(client, config):
    found = client.search_runs(
        [client.get_experiment_by_name(config.tracking.mlflow.experiment).experiment_id]
    )
    assert len({one.info.run_name for one in found}) == len(found)
    return {one.info.run_name: one for one in found}


def history(client, remote, name="train/loss"):
    return sorted((one.step, one.value) for one in client.get_metric_history(remote.info.run_id, name))


def test_it_is_one_run_with_one_value_a_step_across_restarts_and_drivers(client, config):
    for start, end, state, shown in [(0, 7, "stopped", "KILLED"), (4, 250, "finished", "FINISHED")]:
        config = config.model_copy(update={"eval": config.eval.model_copy(update={"every": end})})
        trackers = Trackers(config, pytest.fail)
        with held_run(config) as (run, generation):
            trackers.start(run)
            with attempt(run, generation, start) as recorder:
                record_steps(recorder, range(start + 1, end + 1), loss=float(end))
            run.append(RunEnded(state=state, step=end), generation)
        trackers.close()
        (remote,) = runs_of(client, config).values()
        assert remote.info.status == shown
    assert history(client, remote) == [(step, 7 if step <= 7 else 250) for step in range(1, 251)]
    assert (remote.data.params["optimizer.lr"], remote.data.params["eval.every"]) == ("0.0003", "7")
    assert config.storage not in str(remote.data.params)


def test_a_rewind_goes_on_as_a_new_run_with_its_history(client, config):
    with held_run(config) as (run, generation):
        mirror = MlflowMirror(run, config)
        with attempt(run, generation, 0) as recorder:
            record_steps(recorder, range(1, 6))
        mirror.sync(last=False)
        run.append(Rewound(attempt=1, step=2), generation)
        with attempt(run, generation, 2, "rollback") as recorder:
            record_steps(recorder, [3, 4], loss=1.0)
        mirror.sync(last=False)
    found = {name: (one.info.status, history(client, one)) for name, one in runs_of(client, config).items()}
    assert found == {
        "demo": ("KILLED", [(1, 2), (2, 2), (3, 2), (4, 2)]),
        "demo-rewind-1": ("RUNNING", [(1, 2), (2, 2), (3, 1)]),
    }


def test_odd_names_divergence_and_a_batch_sent_twice_lose_and_double_nothing(client, config):
    logged = {"../a//b/": 1, "x" * 300: 2, "naïve (F1)": 3}
    with held_run(config) as (run, generation), attempt(run, generation, 0) as recorder:
        record_steps(recorder, [1], loss=math.inf, eval_metrics={"pass@1": 0.5}, logged=logged)
    MlflowMirror(run, config).sync(last=True)
    client.delete_tag(
        runs_of(client, config)["demo"].info.run_id, "elastic.step"
    )  # As a kill would leave it.
    MlflowMirror(run, config).sync(last=True)
    remote = runs_of(client, config)["demo"]
    assert history(client, remote, "eval/pass_1") == [(1, 0.5)]
    assert [math.isnan(value) for _, value in history(client, remote)] == [True]
    assert sorted(one for name, one in remote.data.metrics.items() if name.startswith("logged/")) == [1, 2, 3]
    assert remote.info.status == "FAILED"


def test_generations_are_kept_as_a_table_for_each_evaluation(client, config, tmp_path):
    client.create_experiment(config.tracking.mlflow.experiment, artifact_location=str(tmp_path / "artifacts"))
    sample = {"set": "eval", "prompt": "2 + 2", "output": "<b>5</b>", "reference": "4"}
    with held_run(config) as (run, generation), attempt(run, generation, 0) as recorder:
        record_steps(recorder, [1])
        record_steps(recorder, [2], generations=[sample])
    MlflowMirror(run, config).sync(last=True)
    (path,) = (tmp_path / "artifacts").rglob("eval/generations/*")
    assert path.name == "step-2.json"
    assert json.loads(path.read_text()) == {"columns": [*sample], "data": [[*sample.values()]]}


def test_a_password_in_the_config_is_refused_and_not_repeated():
    with pytest.raises(ConfigError, match="MLFLOW_TRACKING_URI") as refusal:
        minimal_config("tracking.mlflow.tracking_uri=postgresql+psycopg://me:secret@db/mlflow")
    assert "secret" not in str(refusal.value)


def test_an_amendment_is_a_tag_and_one_that_undoes_steps_goes_on_as_a_new_run(client, config):
    with held_run(config) as (run, generation):
        mirror = MlflowMirror(run, config)
        with attempt(run, generation, 0) as recorder:
            record_steps(recorder, range(1, 6))
        mirror.sync(last=False)
        run.append(Amended(attempt=1, step=2, course=[], undoes_steps=True), generation)
        with attempt(run, generation, 2, "amend") as recorder:
            recorder.step(
                {"step": 3, "loss": 1.0, "amended": {"optimizer.lr": 0.5, "data.train": ["secret"]}}
            )
        mirror.sync(last=True)
    remote = runs_of(client, config)["demo-rewind-1"]
    assert remote.data.tags["amended_after_step_2"] == "optimizer.lr=0.5, data.train=changed"
    assert history(client, remote, "run/amended") == [(3, 1)]
