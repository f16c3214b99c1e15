"""Five ways in which resuming has broken these models for people who trained them with other code."""

import json
import math
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForMaskedLM

from elastic.checkpoint.catalog import Catalog
from elastic.checkpoint.verify import verify
from elastic.errors import ConfigError, RestoreMismatchError
from elastic.operations.amend import extend_run
from elastic.operations.export import export
from elastic.tasks.pretraining.condenser import Condenser
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from elastic.training.setup.model import load_model
from tests.support.recipes import Prepared, recipe_config, write_rows
from tests.support.runs import column, merged, run_of, start_steps, train_until_killed, trajectory


def scores_in_a_fresh_process(config, steps):
    script = (
        "import json, sys\n"
        "from elastic.runs.run import Run\n"
        "from elastic.operations.rescore import rescore\n"
        "print(json.dumps([rescore(Run(sys.argv[1]), int(step))['eval_loss'] for step in sys.argv[2:]]))"
    )
    command = [sys.executable, "-c", script, run_of(config).location, *map(str, steps)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def kept(config):
    return {checkpoint.step: checkpoint for checkpoint in Catalog(run_of(config)).kept()}


def test_retnet_keeps_learning_after_a_resume(tmp_path):
    """Forward passes had used stale low-precision weights, while the saved ones drifted away from them."""
    train = {"precision": "bf16", "exact": True, "steps": 10}
    straight, resumed = (recipe_config(tmp_path, "retnet", name=name, train=train) for name in ("a", "b"))
    train_locally(straight, workers=1)
    train_until_killed(resumed, 2, Fault("kill", 5, rank=1))
    train_locally(resumed, workers=1)

    assert start_steps(resumed)[-1] > 0
    assert trajectory(resumed) == trajectory(straight), "losses, rates, weights and moments"
    live = column(resumed, "eval_loss")
    assert live[9] < live[7] < live[3]
    assert scores_in_a_fresh_process(resumed, [10]) == pytest.approx([live[9]], rel=1e-6)


def test_cocondenser_resumes_with_its_head_and_optimizer_and_no_missing_keys(tmp_path):
    """The backbone had been saved under bare names and loaded under prefixed ones, and the optimizer lost."""
    train = {"steps": 4, "global_batch": 4}
    straight, resumed = (
        recipe_config(tmp_path, "cocondenser", name=name, train=train) for name in ("a", "b")
    )
    train_locally(straight)
    train_locally(resumed, faults=[Fault("pause", 2)])
    train_locally(resumed)
    assert start_steps(resumed) == [0, 2]
    assert trajectory(resumed) == trajectory(straight)

    def task_with(head_layers):
        config = merged(resumed, {"name": "other", "task": {"n_head_layers": head_layers}})
        return Prepared(config).task

    checkpoint, headless = export(run_of(resumed), tmp_path / "export"), task_with(1)
    with pytest.raises(RestoreMismatchError, match=r"condenser_head\.layers\.1\."):
        load_model(task_with(2), checkpoint)
    headless.build_model = lambda: _without_head(Condenser.build_model(headless))
    with pytest.raises(RestoreMismatchError, match=r"condenser_head\.layers\.0\."):
        load_model(headless, checkpoint)

    plain, report = AutoModelForMaskedLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    trained = _without_head(load_model(task_with(1), checkpoint))
    torch.testing.assert_close(plain.state_dict(), trained.state_dict(), atol=0, rtol=0)


def _without_head(model):
    del model.condenser_head
    return model


def test_t5_resumes_on_the_same_masks_and_extends_with_no_jump_in_the_rate(tmp_path):
    """There had been no way to resume, and a longer cosine took the rate from its floor to half its peak."""
    changes = {"train": {"steps": 6, "global_batch": 4}, "schedule": {"final_lr": 1e-5, "warmup": 1}}
    straight, resumed = (recipe_config(tmp_path, "t5", name=name, **changes) for name in ("a", "b"))
    train_locally(straight)
    first_rates = column(straight, "lr")
    with pytest.raises(ConfigError, match="extend"):
        train_locally(merged(straight, {"train": {"steps": 18}}))
    extend_run(run_of(straight), 18, rewarm=6)
    train_locally(straight)

    train_until_killed(resumed, 1, Fault("kill", 5))
    train_locally(resumed)
    extend_run(run_of(resumed), 18, rewarm=6)
    train_until_killed(resumed, 1, Fault("kill", 11))
    train_locally(resumed)

    assert start_steps(resumed)[1] > 0 and 6 < start_steps(resumed)[3] < 12, "within the re-warm"
    assert trajectory(resumed) == trajectory(straight)
    rates = column(resumed, "lr")
    longer = [1e-5 + (0.02 - 1e-5) * (1 + math.cos(math.pi * (t - 1) / 17)) / 2 for t in range(18)]
    assert rates[:6] == first_rates
    assert abs(rates[6] - rates[5]) < (longer[6] - rates[5]) / 5
    assert rates[12:] == pytest.approx(longer[12:])


def test_t5_fully_sharded_keeps_its_best_checkpoint_and_every_one_loads(tmp_path):
    """Rotation had deleted the best checkpoint, and those saved along the way held freed shards."""
    # The eval text shares no byte with the training text, so its loss soon rises.
    unseen = write_rows(tmp_path, [{"text": "съешьжеещёэтихмягкихбулок" * 6}])
    config = recipe_config(
        tmp_path,
        "t5",
        stage=3,
        task={"noise_density": 0.5, "mean_span_length": 30},
        model={"config": {"initializer_factor": 0.1}},
        data={"eval": [unseen]},
        train={"steps": 12, "global_batch": 6},
        optimizer={"type": "adamw", "lr": 0.05},
        eval={"every": 2},
        checkpoint={"keep_best": 1, "keep_last": 1},
    )
    train_until_killed(config, 2, Fault("kill", 9, rank=1))
    train_locally(config, workers=3)

    scores = {step: loss for step, loss in enumerate(column(config, "eval_loss"), 1) if loss is not None}
    best = min(scores, key=scores.get)
    assert best < start_steps(config)[-1], "the minimum came before the restart"
    assert {step: one.kept_for for step, one in kept(config).items()} == {best: ["best"], 12: ["last"]}
    assert scores_in_a_fresh_process(config, [best, 12]) == pytest.approx(
        [scores[best], scores[12]], rel=1e-5
    )


def test_bert_remembers_its_best_loss_and_has_a_whole_checkpoint_whenever_it_is_killed(tmp_path):
    """The best loss had been lost on restart, and folders deleted before their replacements existed."""
    task = {"type": "tests.support.scripted:ScriptedBert", "eval_losses": [2.0, 2.5, 1.99, 1.97, 2.2]}
    config = recipe_config(
        tmp_path,
        "bert",
        task=task,
        train={"steps": 5, "global_batch": 2},
        eval={"every": 1},
        checkpoint={"every": 1, "keep_last": 1, "min_improvement": 0.01},
    )
    for phase, step, latest, best in [
        ("save.begin", 2, 1, 2.0),
        ("save.shard_written", 3, 2, 2.0),
        ("save.shards_gathered", 4, 3, 2.0),
        ("delete.uncommitted", 4, 4, 1.97),
        ("save.committed", 5, 5, 1.97),
    ]:
        train_until_killed(config, 1, Fault("kill", step, phase))
        for checkpoint in kept(config).values():
            verify(checkpoint)
        assert max(kept(config)) == latest, phase
        assert Catalog(run_of(config)).best().eval_loss == pytest.approx(best), phase
