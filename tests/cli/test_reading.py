"""The commands that only read a run."""

import subprocess
import sys
from pathlib import Path

import pytest

from elastic.runs.events import RunEnded
from tests.support.cli import elastic, snapshot
from tests.support.configs import minimal_config
from tests.support.records import attempt, held_run, record_steps


def test_status_has_the_documented_fields(location):
    status = elastic("status", location, "--json").json()
    assert (status["state"], status["step"], status["durable_step"]) == ("finished", 12, 12)
    assert [(one["workers"], one["reason"]) for one in status["attempts"]] == [(2, "start"), (1, "resume")]
    assert status["attempts"][0]["start_step"] == 0 < status["attempts"][1]["start_step"] < 8
    assert status["workers"] == []
    assert 0 < status["goodput"] < 1


def test_status_shows_the_workers_each_restart_with_its_cost_and_the_time(tmp_path):
    with held_run(minimal_config(f"storage={tmp_path}")) as (run, generation):
        with attempt(run, generation, 0) as recorder:
            record_steps(recorder, range(1, 8))
        with attempt(run, generation, 4, "node_lost", "[bold]a\x1b[2J") as recorder:
            record_steps(recorder, [5])
        lines = [" ".join(line.split()) for line in elastic("status", run.location).out.splitlines()]
    assert lines[0] == "demo: running at step 5 of 100"
    assert "1 4001 node-1" in lines
    assert any(line.endswith("3 steps node_lost: [bold]a\ufffd[2J") for line in lines)
    assert any(line.startswith("lost 1.5s") for line in lines)


def test_watch_follows_a_run_until_it_ends(tmp_path):
    with held_run(minimal_config(f"storage={tmp_path}")) as (run, generation):
        command = [sys.executable, "-m", "elastic", "status", run.location, "--watch"]
        watcher = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        first = watcher.stdout.readline()
        run.append(RunEnded(state="stopped", step=0), generation)
    assert "running" in first
    assert "demo: stopped" in watcher.communicate(timeout=60)[0]
    assert watcher.returncode == 0


def test_metrics_are_one_row_a_step_with_replayed_steps_once(location):
    rows = elastic("metrics", location).json_lines()
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert [row["step"] for row in rows if "eval_loss" in row] == [4, 8, 12]
    assert all({"loss", "lr", "workers", "time"} <= row.keys() for row in rows)
    assert (rows[0]["workers"], rows[-1]["workers"]) == (2, 1)


def test_checkpoints_are_listed_by_step_with_why_each_is_kept(location):
    rows = elastic("checkpoints", location, "--json", "--verify").json()
    assert [(row["step"], row["kept_for"]) for row in rows] == [
        (4, ["every"]),
        (8, ["every"]),
        (10, ["last"]),
        (12, ["best", "last", "every"]),
    ]
    assert [row["eval_loss"] is None for row in rows] == [False, False, True, False]
    assert all(Path(row["path"]).is_dir() and row["digest"] and row["sound"] for row in rows)
    assert rows[0]["path"] in elastic("checkpoints", location).out


def test_verify_names_a_damaged_checkpoint_exits_1_and_changes_nothing(location):
    damaged = Path(elastic("checkpoints", location, "--json").json()[1]["path"])
    shard = next(damaged.rglob("*.safetensors"))
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    before = snapshot(location)
    result = elastic("checkpoints", location, "--verify")
    assert result.code == 1
    assert result.err.startswith(f"{damaged.name} is damaged") and shard.name in result.err
    assert snapshot(location) == before


def test_export_and_eval_use_the_best_checkpoint_unless_told_otherwise(location, tmp_path):
    assert "exported step 12" in elastic("export", location, "--to", tmp_path / "model").out
    assert (tmp_path / "model" / "model.safetensors").exists()
    scores = elastic("eval", location, "--checkpoint", 4, "--json").json()
    assert scores["step"] == 4
    assert scores["eval_loss"] == pytest.approx(scores["recorded_eval_loss"], abs=1e-5)


@pytest.mark.parametrize(
    "command",
    ["status", "metrics", "checkpoints", "report", "eval", "stop", "extend --steps 9", "rewind --to 1"],
)
def test_a_place_with_no_run_is_bad_input_and_stays_empty(tmp_path, command):
    result = elastic(*command.split(), tmp_path / "nothing")
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith("error: there is no run at")
    assert list(tmp_path.iterdir()) == []


def test_commands_that_need_no_model_import_neither_torch_nor_ray(location, tmp_path):
    commands = [[name, location] for name in ("status", "metrics", "checkpoints", "report", "stop")]
    commands += [
        ["extend", location, "--steps", "20"],
        ["rewind", location, "--to", "8"],
        ["init"],
        ["--help"],
    ]
    script = (
        "import sys; from elastic.cli.main import app\n"
        f"for command in {commands}: app(command, standalone_mode=False)\n"
        "assert not {'torch', 'ray', 'transformers', 'deepspeed'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
