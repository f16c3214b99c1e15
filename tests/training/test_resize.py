"""The number of workers and the ZeRO stage do not show in the loss curve."""

import pytest

from elastic.checkpoint.catalog import Catalog
from elastic.errors import ConfigError
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from tests.support.runs import column, run_of, start_steps, tiny_config, train_until_killed, trajectory


def term(config, name):
    return [losses[name] for losses in column(config, "losses")]


def test_two_then_three_then_one_workers_across_stages_follow_one_curve(tmp_path):
    def config(name, stage):
        changes = {"train": {"steps": 48}, "checkpoint": {"every": 8}, "eval": {"every": 16}}
        return tiny_config(tmp_path, name, stage, task={"type": "tests.support.tasks:Witness"}, **changes)

    steady, resized = config("steady", 0), config("resized", 1)
    train_locally(steady, 1)

    train_until_killed(config("resized", 3), 2, Fault("kill", 8, "save.committed"))
    train_locally(config("resized", 2), 3, [Fault("pause", 28, rank=2)])
    train_locally(resized, 1)

    assert column(resized, "workers") == [2] * 8 + [3] * 20 + [1] * 20
    assert term(resized, "samples") == term(steady, "samples")
    assert len(set(term(steady, "samples"))) > 40
    assert column(resized, "lr") == column(steady, "lr")
    assert term(resized, "tokens") == pytest.approx(term(steady, "tokens"), abs=1e-5)
    assert column(resized, "eval_loss") == pytest.approx(column(steady, "eval_loss"), abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_exact_mode_gives_one_digest_at_any_size_stage_and_history(tmp_path, precision):
    def config(name, stage):
        optimizer = {"type": "rms_adamw", "lr": 0.05} if precision == "bf16" else {}
        train = {"steps": 8, "exact": True, "precision": precision}
        return tiny_config(tmp_path, name, stage, train=train, optimizer=optimizer)

    train_locally(config("alone", 0), 1)
    expected = trajectory(config("alone", 0))
    for stage, workers in [(1, 2), (2, 3)] if precision != "fp16" else []:
        train_locally(config(f"on-{workers}", stage), workers)
        assert trajectory(config(f"on-{workers}", stage)) == expected

    train_until_killed(config("stormy", 0), 3, Fault("kill", 2, "save.committed"))
    train_until_killed(config("stormy", 2), 1, Fault("kill", 4, "save.committed"))
    train_locally(config("stormy", 3), 2)
    assert start_steps(config("stormy", 3)) == [0, 2, 4]
    assert trajectory(config("stormy", 3)) == expected


def test_eight_workers_then_five_then_eight_end_on_one_workers_digest(tmp_path):
    def config(name, stage):
        # Eleven micro-batches leave fillers at both sizes.
        train = {"steps": 6, "global_batch": 11, "micro_batch": 1, "exact": True}
        return tiny_config(tmp_path, name, stage, train=train)

    train_locally(config("alone", 0), 1)
    train_until_killed(config("resized", 3), 8, Fault("kill", 2, "save.committed"))
    train_locally(config("resized", 2), 5, [Fault("pause", 4, rank=4)])
    train_locally(config("resized", 3), 8)

    assert column(config("resized", 3), "workers") == [8, 8, 5, 5, 8, 8]
    assert trajectory(config("resized", 3)) == trajectory(config("alone", 0))


def test_exact_mode_holds_for_a_plain_module_with_an_unused_parameter(tmp_path):
    digests = set()
    for stage, workers in [(0, 1), (2, 3), (3, 2)]:
        task, train = {"type": "tests.support.tasks:Plain"}, {"steps": 3, "exact": True}
        config = tiny_config(tmp_path, f"run-{stage}", stage, task=task, train=train)
        train_locally(config, workers)
        digests.add(Catalog(run_of(config)).latest().digest)
    assert len(digests) == 1


def test_batches_that_use_different_parameters_are_summed_rightly_or_refused(tmp_path):
    def config(name, stage, task):
        return tiny_config(
            tmp_path, name, stage, task={"type": f"tests.support.tasks:{task}"}, train={"steps": 4}
        )

    alone, sharded = config("alone", 0, "Forked"), config("sharded", 2, "DeclaredForked")
    train_locally(alone, 1)
    for shared in (sharded, config("replicated", 0, "Forked")):
        train_locally(shared, 2)
        for field in ("loss", "eval_loss"):
            assert column(shared, field) == pytest.approx(column(alone, field), abs=1e-5)
    with pytest.raises(ConfigError, match="ranks used different parameters"):
        train_locally(config("undeclared", 2, "Forked"), 2)
    with pytest.raises(ConfigError, match="use stage 0 to 2"):
        train_locally(config("stage-3", 3, "DeclaredForked"), 2)


def test_a_gradient_of_none_counts_as_zero(tmp_path):
    plain, withholding = (
        tiny_config(tmp_path, task, 0, task={"type": f"tests.support.tasks:{task}"}, train={"steps": 2})
        for task in ("Plain", "Withholding")
    )
    train_locally(plain, 1)
    train_locally(withholding, 1)
    assert column(withholding, "grad_norm") == column(plain, "grad_norm")


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [
        ({"type": "muon"}, "bf16"),
        ({"type": "torch.optim:NAdam"}, "fp32"),
        pytest.param({"type": "muon"}, "fp32", marks=pytest.mark.long),
        pytest.param({"type": "tests.support.optimizers:Lion"}, "fp16", marks=pytest.mark.long),
    ],
    ids=str,
)
def test_muon_and_a_users_class_are_exact_through_a_kill_and_every_stage(tmp_path, optimizer, precision):
    def config(name, stage):
        groups = [{"match": "*.ln_f", "lr": 0.01}, {"match": "*.mlp", "weight_decay": 0.2}]
        train = {"steps": 8, "exact": True, "precision": precision}
        return tiny_config(tmp_path, name, stage, train=train, optimizer=optimizer | {"groups": groups})

    train_locally(config("alone", 1), 1)
    train_until_killed(config("resized", 3), 2, Fault("kill", 2, "save.committed"))
    train_locally(config("resized", 2), 3, [Fault("pause", 5)])
    train_locally(config("resized", 0), 2)
    assert column(config("resized", 0), "workers") == [2] * 2 + [3] * 3 + [2] * 3
    assert trajectory(config("resized", 0)) == trajectory(config("alone", 1))
