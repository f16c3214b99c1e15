"""The Ray Tune example, run as a user would on a cluster of two nodes."""

import os
import subprocess
import sys

import pytest

from elastic import Catalog, Run, read_status
from elastic.cluster.embedded.cluster import LocalCluster
from tests.support.cli import write_config
from tests.support.runs import tiny_config
from tests.support.staging import ROOT


@pytest.mark.ray
@pytest.mark.long
def test_the_example_finishes_the_better_trial_and_the_other_saves_and_stops(tmp_path):
    # The high rate soon stops improving, and finishes. The low one would improve for thousands of steps.
    changes = {"train": {"steps": 10**6, "global_batch": 4}, "eval": {"every": 10, "patience": 1}}
    changes |= {"checkpoint": {"every": 10**6}}
    workers = {"min_workers": 2, "max_workers": 2}
    config = write_config(tmp_path, tiny_config(tmp_path, storage="runs", cluster=workers, **changes))
    with LocalCluster(1) as cluster:
        cluster.add_node()  # Tune would keep all that a trial starts on the trial's own node.
        done = subprocess.run(
            [sys.executable, ROOT / "examples/ray_tune.py", config],
            cwd=tmp_path,
            env=os.environ | cluster.environment,
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    better, worse = (Run(path) for path in sorted((tmp_path / "runs").glob("run-*")))
    assert "best: lr 0.003" in done.stdout and f"in runs/{better.folder.name}" in done.stdout
    assert read_status(better).state == "finished"
    stopped = read_status(worse)
    assert stopped.state == "stopped" and "Tune ended the trial" in stopped.detail
    assert 10 <= Catalog(worse).latest().step == stopped.step
