"""Ray Train keeps, offers and shows the run. It is started by the documented command, from a checkout."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from pyarrow.fs import FileSelector

from elastic.checkpoint.catalog import Catalog
from elastic.cluster.adapter.checkpoints import checkpoint_config
from elastic.cluster.adapter.jobs import token_headers
from elastic.cluster.adapter.train import run_config
from elastic.cluster.embedded.cluster import LocalCluster
from elastic.cluster.filesystem import as_filesystem
from elastic.cluster.warm.pool import POOL_VARIABLE
from elastic.cluster.worker.gates import GATES_VARIABLE, Gate
from elastic.config.training import CheckpointConfig
from elastic.reports.status import read_status
from elastic.runs.lease import lease_holder
from elastic.runs.storage import Folder
from elastic.training.local import train_locally
from tests.support.ray_callbacks import NOTES_VARIABLE
from tests.support.runs import column, run_of, start_steps, tiny_config, trajectory
from tests.support.staging import ROOT, eventually

PROGRAMS = Path(sys.executable).parent
SETTINGS = {
    "train": {"steps": 12, "global_batch": 4, "exact": True},
    "eval": {"every": 4},
    # With copies in memory, a restart would not read the checkpoint that Ray Train offers.
    "checkpoint": {"every": 2, "keep_best": 1, "keep_last": 2, "copy_every": "never"},
    "cluster": {"min_workers": 2, "max_workers": 2},
}
PATIENCE = 300


class Checkout:
    """A copy of the project, from which jobs are submitted to a head and two nodes on this machine."""

    def __init__(self, folder, cluster, config):
        self._folder, self.cluster, self.job = folder / "checkout", cluster, None
        for name in ("elastic", "jobs", "tests/support"):
            shutil.copytree(ROOT / name, self._folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        (self._folder / "run.json").write_text(json.dumps(config))
        self._log = folder / "job.log"

    def submit(self, callback="Noting"):
        variables = {"RAY_TRAIN_CALLBACKS": f"tests.support.ray_callbacks.{callback}"}
        options = [
            "--address",
            self.cluster.dashboard_url,
            "--runtime-env-json",
            json.dumps({"env_vars": variables}),
        ]
        documented = ["--working-dir", ".", "--", "python", "jobs/train.py", "run.json"]
        with self._log.open("w") as log:
            command = [PROGRAMS / "ray", "job", "submit", *options, *documented]
            self.job = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)

    def until(self, condition):
        def checked():
            assert self.job.poll() is None, self._log.read_text()
            return condition()

        return eventually(checked, PATIENCE)

    def ends(self):
        self.job.wait(PATIENCE)
        return self._log.read_text()

    def train_run(self):
        """The dashboard's one run, once it has any."""
        reply = requests.get(f"{self.cluster.dashboard_url}/api/train/v2/runs/v1", headers=token_headers())
        runs = reply.json()["train_runs"] if reply.ok else []
        assert len(runs) <= 1, [run["name"] for run in runs]
        return runs[0] if runs else {"status": None, "attempts": []}

    def shown(self):
        run = self.train_run()
        return run["status"], [(one["status"], len(one["workers"])) for one in run["attempts"]]

    def metrics(self):
        folder = Path(self.cluster.environment["ELASTIC_LOCAL_CLUSTER"])
        listed = folder / "prom_metrics_service_discovery.json"
        targets = json.loads(listed.read_text())[0]["targets"] if listed.exists() else []
        pages = []
        for target in targets:
            try:
                pages.append(
                    requests.get(f"http://{target}/metrics", headers=token_headers(), timeout=10).text
                )
            except requests.ConnectionError:
                continue  # Such as the autoscaler's, which this cluster does not have.
        return "".join(pages)


@pytest.fixture
def checkout(tmp_path):
    environment = {
        "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
        GATES_VARIABLE: str(tmp_path),
        NOTES_VARIABLE: str(tmp_path / "notes.jsonl"),
        "RAY_enable_metrics_collection": "1",
        "RAY_metrics_report_interval_ms": "5000",
    }
    # Cold, as a user's own cluster is: the job's driver brings the fork server, which imports from the job.
    with LocalCluster(dashboard=True, warm=False, env=environment) as cluster:
        assert POOL_VARIABLE not in cluster.environment
        for _ in range(2):
            cluster.add_node()
        checkout = Checkout(tmp_path, cluster, tiny_config(tmp_path, **SETTINGS))
        yield checkout
        if checkout.job:
            checkout.job.kill()
            checkout.job.wait()


def steps_on_disk(run):
    return [int(one.name.split("-")[1]) for one in (run.folder / "checkpoints").list()]


def notes_in(folder):
    path = folder / "notes.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.ray
@pytest.mark.timeout(1800)
def test_ray_train_keeps_offers_and_shows_a_run_that_is_submitted_from_a_checkout(checkout, tmp_path):
    reference, config = (tiny_config(tmp_path, name, **SETTINGS) for name in ("reference", "run"))
    train_locally(reference, 1)
    run, gate = run_of(config), Gate(tmp_path, "step")

    # The save of step 8 has waited for that of step 6 to be reported, and the manager has deleted step 2.
    gate.close(9)
    checkout.submit()
    checkout.until(lambda: notes_in(tmp_path))
    # At once, since Ray shows a worker's gauge only for a while after a report.
    checkout.until(lambda: "ray_train_report_total_blocked_time_s{" in checkout.metrics())
    held = checkout.until(gate.held)
    checkout.until(lambda: steps_on_disk(run) == [4, 6, 8] and Catalog(run).latest().step == 8)
    checkout.until(lambda: checkout.shown() == ("RUNNING", [("RUNNING", 2)]))
    shown = checkout.train_run()
    assert [one["pid"] for one in shown["attempts"][0]["workers"]] == [one.pid for one in held]
    running = rf'ray_train_controller_state{{.*controller_state="RUNNING".*run_id="{shown["id"]}".*}} 1'
    checkout.until(lambda: re.search(running, checkout.metrics()))

    # Step 8 was never reported, so only a manager that is rebuilt from the manifests can offer it.
    shard = Catalog(run).latest().folder.local_path / "shard-00001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    gate.close(9, after_attempt=1)
    os.kill(held[1].pid, signal.SIGKILL)
    checkout.until(lambda: gate.held() and gate.held()[0].attempt == 2)
    assert list(run.history().damaged) == ["step-00000008-a0001"]
    checkout.until(lambda: checkout.shown() == ("RUNNING", [("ERRORED", 2), ("RUNNING", 2)]))
    assert "rank 1" in checkout.train_run()["attempts"][0]["status_detail"]

    checkout.until(lambda: Catalog(run).latest().step == 8)
    os.kill(lease_holder(run).pid, signal.SIGKILL)
    checkout.ends()
    eventually(lambda: checkout.shown()[0] == "ABORTED", PATIENCE)

    gate.open()
    checkout.submit()
    output = checkout.ends()
    assert checkout.job.returncode == 0, output
    assert checkout.shown() == ("FINISHED", [("ERRORED", 2), ("ABORTED", 2), ("FINISHED", 2)])
    assert checkout.train_run()["name"] == "run"

    assert trajectory(config) == trajectory(reference)
    assert start_steps(config) == [0, 6, 8]
    kept = [one.step for one in Catalog(run_of(reference)).kept()]
    assert steps_on_disk(run) == sorted([*kept, 8]), "what the policy keeps, and the one that was set aside"

    notes, losses = notes_in(tmp_path), column(config, "eval_loss")
    reports = [note for note in notes if "metrics" in note]
    assert {note["run_id"] for note in notes} == {shown["id"]}
    assert [note["stored_step"] for note in reports] == [2, 4, 6, 10, 12]
    assert reports[1]["metrics"] == [{"step": 4, "eval_loss": losses[3]}] * 2
    assert reports[1]["ranking"] == ["eval_loss", "min"]
    assert [1 in note["failed_ranks"] for note in notes if "failed_ranks" in note] == [True]


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_stop_shows_as_aborted_and_a_callbacks_exception_ends_the_run_as_errored(checkout, tmp_path):
    run, gate = run_of(tiny_config(tmp_path, **SETTINGS)), Gate(tmp_path, "step")
    gate.close(3)
    checkout.submit()
    checkout.until(gate.held)
    run.request_stop()
    checkout.ends()
    assert checkout.shown() == ("ABORTED", [("FINISHED", 2)])
    assert checkout.train_run()["status_detail"] == "stopped by elastic stop"

    gate.open()
    checkout.submit("Raising")
    assert "error: a ray.train callback raised ValueError: the pager is down" in checkout.ends()
    assert checkout.shown() == ("ERRORED", [("FINISHED", 2), ("ERRORED", 2)])
    assert read_status(run).state == "failed"


def test_ray_does_not_probe_the_runs_storage(tmp_path):
    config = run_config(Folder(tmp_path / "run"), checkpoint_config(CheckpointConfig()), {})
    assert config.storage_context.experiment_fs_path == str(tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_a_callback_can_read_a_checkpoint_in_a_bucket_and_cannot_change_it(s3):
    from ray.train import Checkpoint

    folder = Folder(f"{s3.location}/run")
    folder.write("checkpoints/a/manifest.json", b"{}")
    folder.write("checkpoints/a/assets/job.json", b"job")
    filesystem, path = as_filesystem(folder)
    assert filesystem == as_filesystem(Folder(folder.location))[0]
    with Checkpoint(f"{path}/checkpoints/a", filesystem).as_directory() as copy:
        assert Path(copy, "assets/job.json").read_bytes() == b"job"
    with pytest.raises(PermissionError):
        filesystem.delete_dir(f"{path}/checkpoints/a")
    assert len(filesystem.get_file_info(FileSelector(f"{path}/checkpoints"))) == 1
