"""`elastic extend` and `elastic rewind`, on real runs."""

import shutil
from itertools import pairwise
from pathlib import Path

import pytest

from elastic.config.load import load_config
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from tests.support.cli import elastic, snapshot, write_config
from tests.support.records import held_run
from tests.support.runs import column, merged, run_of, train_until_killed, trajectory


def kept_steps(location):
    return [row["step"] for row in elastic("checkpoints", location, "--json").json()]


def test_an_extended_run_keeps_its_past_re_warms_and_survives_a_kill(finished, location, tmp_path):
    past = elastic("metrics", location).json_lines()
    shown = elastic("extend", location, "--steps", 30, "--rewarm", 8)
    status = elastic("status", location, "--json").json()
    assert (shown.code, status["state"], status["total_steps"]) == (0, "stopped", 30)

    shutil.copytree(finished["storage"], tmp_path / "twin")
    twin = merged(finished, {"storage": str(tmp_path / "twin"), "train": {"steps": 30}})
    assert train_locally(finished).step == 30
    train_until_killed(twin, 1, Fault("kill", step=17))
    train_locally(twin)
    assert trajectory(twin) == trajectory(finished)

    assert elastic("metrics", location).json_lines()[:12] == past
    rates = column(finished, "lr")
    moves = [after - before for before, after in pairwise(rates[11:20])]
    assert moves == pytest.approx([moves[0]] * 8) and moves[0] > 0
    assert rates[19:] == sorted(rates[19:], reverse=True)
    table = {int(line.split()[0]): line.split()[1:] for line in shown.out.splitlines() if line[:1].isdigit()}
    assert table[12] == [f"{rates[11]:.3e}"] * 2
    assert all(after == f"{rates[step - 1]:.3e}" for step, (_, after) in table.items())


def test_after_two_extensions_a_config_may_give_any_length_that_the_run_has_had(finished, location, tmp_path):
    assert [elastic("extend", location, "--steps", steps).code for steps in (30, 50)] == [0, 0]
    config = write_config(tmp_path, finished)
    codes = {steps: elastic("check", config, f"train.steps={steps}").code for steps in (12, 30, 40, 50)}
    assert codes == {12: 0, 30: 0, 40: 2, 50: 0}


def test_a_dry_run_shows_the_rates_and_records_nothing(location):
    before = snapshot(location)
    assert "rate after" in elastic("extend", location, "--steps", 30, "--dry-run").out
    assert snapshot(location) == before


def test_rewind_sets_later_checkpoints_aside_and_the_replay_is_the_same_run(finished, location):
    original = trajectory(finished)
    paths = [Path(row["path"]) for row in elastic("checkpoints", location, "--json").json()]
    assert elastic("rewind", location, "--to", 8).out.count("set aside") == 2
    status = elastic("status", location, "--json").json()
    assert (status["state"], status["step"], status["durable_step"]) == ("stopped", 8, 8)
    assert (kept_steps(location), column(finished, "step")) == ([4, 8], list(range(1, 9)))

    train_locally(finished)
    assert trajectory(finished) == original
    assert all((path / "manifest.json").exists() for path in paths)


def test_steps_skipped_by_a_rewind_make_no_update(finished, location):
    original = trajectory(finished)
    assert elastic("rewind", location, "--to", 8, "--skip", "9-10", "--skip", "12").code == 0
    train_locally(finished)
    after = trajectory(finished)
    assert [step for step, skipped in zip(after["step"], after["skipped"], strict=True) if skipped] == [
        9,
        10,
        12,
    ]
    assert (after["lr"], after["loss"][:8]) == (original["lr"], original["loss"][:8])
    assert after["digest"] != original["digest"]


def test_rewinding_to_the_head_leaves_a_finished_run_finished(location):
    assert elastic("rewind", location, "--to", "latest").code == 0
    assert elastic("status", location, "--json").json()["state"] == "finished"


def test_rewind_does_not_give_up_sound_checkpoints_for_a_damaged_one(location):
    target = Path(elastic("checkpoints", location, "--json").json()[0]["path"])
    next(target.rglob("*.safetensors")).unlink()
    result = elastic("rewind", location, "--to", 4)
    assert result.code == 1 and "missing" in result.err
    assert kept_steps(location) == [4, 8, 10, 12]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("extend --steps 12", "already 12 steps long"),
        ("extend --steps 20 --rewarm 9", "must be from 1 to 8"),
        ("rewind --to 5", "choose best, latest or 4, 8, 10, 12"),
        ("rewind --to 8 --skip 8", "the run will do steps 9 to 12"),
        ("rewind --to 8 --skip 11-9", "not a step or a range"),
        ("rewind --to 8 --skip 9-99999999999", "the limit"),
    ],
)
def test_a_mistaken_amendment_is_bad_input_and_changes_nothing(location, command, message):
    before = snapshot(location)
    result = elastic(*command.split(), location)
    assert result.code == 2 and message in result.err
    assert snapshot(location) == before


def test_a_run_that_a_driver_holds_cannot_be_amended(finished, location):
    events = run_of(finished).history().events
    with held_run(load_config(finished)):
        results = [elastic("extend", location, "--steps", 20), elastic("rewind", location, "--to", 4)]
    assert all(result.code == 2 and "is held by" in result.err for result in results)
    assert run_of(finished).history().events == events
