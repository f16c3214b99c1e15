"""A user's script, with its own callbacks and optimizer, on the embedded Ray."""

import json
import subprocess
import sys
from itertools import accumulate

import pytest

from elastic import Catalog
from tests.support.cli import write_config
from tests.support.runs import column, run_of, tiny_config

OPTIMIZER = """
import torch

class Momentum(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=0.9)
"""
SCRIPT = """
import json, os, pathlib, signal, sys
import elastic

class Sums(elastic.Callback):
    total = 0.0

    def on_step(self, row, control):
        self.total += row["loss"]
        control.log(total=self.total)
        if row["step"] == 9 and not os.path.exists("killed"):
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

class Alerts(elastic.DriverCallback):
    steps, reasons = [], []

    def on_attempt(self, attempt):
        self.reasons.append(attempt.reason)

    def on_row(self, row):
        self.steps.append(row["step"])
        if row["step"] == 12:
            self.stop("seen enough")

status = elastic.train(sys.argv[1], quiet=True, callbacks=[Sums(), Alerts()])
print(json.dumps([status.state, status.detail, Alerts.steps, Alerts.reasons]))
"""


@pytest.mark.ray
def test_callbacks_of_both_kinds_follow_a_run_through_a_kill_and_stop_it(tmp_path):
    changes = {"train": {"steps": 100_000}, "optimizer": {"type": "mine:Momentum"}}
    config = tiny_config(tmp_path, cluster={"max_workers": 1}, **changes)
    (tmp_path / "mine.py").write_text(OPTIMIZER)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", write_config(tmp_path, config)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    state, detail, steps, reasons = json.loads(done.stdout)
    assert (state, reasons) == ("stopped", ["start", "worker_lost"]) and "Alerts: seen enough" in detail
    assert steps == column(config, "step") == [*range(1, Catalog(run_of(config)).latest().step + 1)]
    assert [one["total"] for one in column(config, "logged")] == [*accumulate(column(config, "loss"))]
