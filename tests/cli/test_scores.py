"""Scores beside the run's own: of other files, and of the weights that it began from."""

import json
from pathlib import Path

import pytest

from elastic.config.load import load_config
from elastic.operations.rescore import score_initial_weights
from elastic.reports.follow import Follower
from elastic.reports.terminal import Terminal
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from elastic.training.setup.job import prepare
from tests.support.cli import elastic, snapshot
from tests.support.runs import column, paragraphs, run_of, tiny_config, write_corpus


def test_status_has_the_last_steps_rate_and_norm_and_the_best_step(finished, location):
    status, shown = elastic("status", location, "--json").json(), elastic("status", location).out
    assert (status["lr"], status["grad_norm"]) == (
        column(finished, "lr")[-1],
        column(finished, "grad_norm")[-1],
    )
    best = elastic("eval", location, "--json").json()
    assert (status["best_step"], status["best_eval_loss"]) == (best["step"], best["recorded_eval_loss"])
    assert status["initial_eval_loss"] is None, "random weights are not scored"
    assert all(f"\n  {name} " in shown for name in ("rate", "grad norm", "best step"))


def test_each_of_other_files_is_scored_and_storage_is_only_read(finished, location, tmp_path):
    text, rows = write_corpus(tmp_path, 5), tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"body": one}) + "\n" for one in paragraphs(5)))
    (noise := tmp_path / "noise.txt").write_text("#@$%" * 50)
    before = snapshot(finished["storage"])
    overrides = ["data.text_field=body", "eval.max_samples=null"]
    result = elastic("eval", location, "--data", text, "--data", rows, "--data", noise, *overrides, "--json")
    losses = result.json()["eval_losses"]
    assert losses[text] == losses[str(rows)] < result.json()["eval_loss"] < losses[str(noise)]
    assert result.json()["recorded_eval_loss"] is None and "warning" not in result.err
    assert "warning: 6 of the" in elastic("eval", location, "--data", text).err
    assert snapshot(finished["storage"]) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "absent.txt"], "absent.txt"),
        (["--data", "a.txt", "b.txt"], "a --data of its own"),
        (["--data", "a.txt", "model.name=gpt2"], "does not say how the files are read"),
        (["--data", __file__, "data.format=text", "data.seq_len=64"], "has 32 positions"),
    ],
)
def test_other_files_that_cannot_be_scored_are_bad_input(location, arguments, cause):
    result = elastic("eval", location, *arguments)
    assert result.code == 2 and cause in result.err


def test_pretrained_weights_are_scored_once_before_the_first_step(location, tmp_path):
    elastic("export", location, "--to", tmp_path / "base")
    held_out = write_corpus(tmp_path, 5)
    config = tiny_config(
        tmp_path, "tuned", 3, train={"steps": 2}, schedule={"warmup": 0}, data={"eval": [held_out]}
    )
    config["model"] = {"name": str(tmp_path / "base")}
    train_locally(config, 2, [Fault("pause", 1)])
    train_locally(config)
    tuned = run_of(config).location
    status = elastic("status", tuned, "--json").json()
    expected = score_initial_weights(prepare(load_config(config))).loss
    assert status["initial_eval_loss"] == pytest.approx(expected, abs=1e-6)
    assert status["initial_eval_loss"] != pytest.approx(status["eval_loss"], abs=1e-4)
    assert column(config, "step") == [1, 2]
    elastic("report", tuned, "--to", tmp_path / "page.html")
    assert f"eval loss at step 0: {expected:.4f}" in (tmp_path / "page.html").read_text()

    again = elastic("eval", tuned, "--data", held_out, "--json").json()
    assert again["eval_loss"] == pytest.approx(status["eval_loss"], abs=1e-6)

    Path(tuned, "initial-score.json").write_text("{")
    damaged = elastic("status", tuned, "--json")
    assert damaged.json()["initial_eval_loss"] is None and "initial-score.json" in damaged.err


def test_progress_has_the_rate_the_gradient_norm_and_the_best_step(tmp_path, capsys):
    config = tiny_config(tmp_path, train={"steps": 4}, eval={"every": 2})
    follower = Follower(Terminal())
    follower.start(run_of(config))
    train_locally(config)
    follower.close()
    last = [line for line in capsys.readouterr().out.splitlines() if line.startswith("training: ")][-1]
    assert (
        f"lr {column(config, 'lr')[-1]:.2e}  grad {column(config, 'grad_norm')[-1]:.3g}  best step " in last
    )
