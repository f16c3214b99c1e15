"""Real workers that begin to compute wrongly."""

import pytest

from elastic import amend_run, rewind_run
from elastic.checkpoint.catalog import Catalog
from elastic.runs.progress import read_progress
from elastic.training.faults import Fault
from elastic.training.local import WorkerLostError, train_locally
from tests.support.bad_machines import explode, inflate, train_on
from tests.support.nodes import Nodes
from tests.support.recipes import recipe_config, save_base_model
from tests.support.runs import column, merged, run_of, start_steps, tiny_config, trajectory
from tests.training.test_divergence import poisoned

SETTINGS = {
    "model": {"config": {"activation_function": "gelu"}},
    "train": {"exact": True},
    "guard": {"audit_every": 4},
    "checkpoint": {"keep_last": 1},
}


def config_of(folder, name="run", stage=2, **changes):
    return tiny_config(folder, name, stage, **merged(SETTINGS, changes))


def mismatches(config):
    found = [(one.mismatch, one.step) for one in run_of(config).history().rewinds if one.mismatch]
    return [(one.step, "".join(one.culprits), "".join(one.suspects), back_to) for one, back_to in found]


def audited(config):
    return [step for step, flag in enumerate(column(config, "audited"), 1) if flag]


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    config = config_of(tmp_path_factory.mktemp("steady"), guard={"audit_every": 0})
    train_locally(config)
    assert not audited(config)
    return trajectory(config)


@pytest.mark.parametrize("stage", [pytest.param(0, marks=pytest.mark.long), 2, 3])
def test_a_worker_that_errs_in_one_bit_is_outvoted_and_changes_no_bit_of_the_run(tmp_path, steady, stage):
    config = config_of(tmp_path, stage=stage)
    outcome = train_on(config, "abc", 1, 5)
    assert outcome.kind == "corrupted"
    assert outcome.detail == "rank 1 on node b computed wrongly at step 8: other workers outvoted it"
    assert mismatches(config) == [(8, "b", "", 2)], "the checkpoint of step 2 outlives keep_last"
    assert train_on(config, "ac").kind == "finished"
    assert trajectory(config) == steady
    assert audited(config) == [1, 3, 4, 8, 12]
    assert [one.step for one in Catalog(run_of(config)).kept()] == [12]
    assert run_of(config).history().rollbacks == 0


def test_two_workers_settle_their_dispute_by_what_the_run_had_got_before(tmp_path, steady):
    config = config_of(tmp_path)
    train_on(config, "ab", 0, 9)
    assert "did not get the result" in train_on(config, "ab", 0, 7).detail
    assert mismatches(config) == [(12, "", "ab", 6), (7, "a", "", 6)]
    train_on(config, "b")
    assert trajectory(config) == steady


def test_a_lone_worker_is_caught_by_a_known_answer_before_the_run_can_finish(tmp_path):
    config = config_of(tmp_path, guard={"audit_every": None})
    outcome = train_locally(config, 1, [Fault("wrong_arithmetic", 11)])
    assert (outcome.kind, outcome.step) == ("corrupted", 0)
    assert "at step 12: it failed a test whose answer is known" in outcome.detail
    assert not Catalog(run_of(config)).kept()


def test_no_copy_in_memory_from_past_the_clean_step_is_restored(tmp_path, steady):
    config = config_of(tmp_path, checkpoint={"copy_every": 1})
    with Nodes("abc") as nodes:
        host = nodes.host("abc", Fault("wrong_arithmetic", 5, rank=2), Fault("kill", 8, "rollback.recorded"))
        with pytest.raises(WorkerLostError):
            train_locally(config, 3, host=host)
        assert max(header.step for header in nodes.headers("a").values()) == 7
        train_locally(config, 2, host=nodes.host("ab"))
    assert start_steps(config) == [0, 2]
    assert trajectory(config) == steady


def test_a_clean_checkpoint_is_still_the_clean_one_when_a_handover_cut_its_save_short(tmp_path, steady):
    config = config_of(tmp_path, checkpoint={"copy_every": 1})
    with Nodes("a") as nodes:
        leaving = nodes.host("a", stall_saves_from=6, hand_over_at=6)
        assert train_locally(config, host=leaving).kind == "handed_over"
        outcome = train_locally(config, host=nodes.host("a", Fault("wrong_arithmetic", 7)))
        assert (outcome.kind, outcome.step) == ("corrupted", 6)
        train_locally(config, host=nodes.host("a"))
    assert trajectory(config) == steady


@pytest.mark.parametrize(("operator", "spoil"), [("gelu_backward", explode), ("log", inflate)])
def test_a_non_finite_step_or_a_spike_is_audited_before_the_data_is_blamed(tmp_path, operator, spoil):
    guard = {"audit_every": 1000, "max_rollbacks": 1, "max_skips": 1, "spike_steps": 1}
    config = config_of(tmp_path, guard=guard)
    assert train_on(config, "abc", 2, 10, spoil, operator).kind == "corrupted"
    assert mismatches(config) == [(10, "c", "", 0)]
    assert not run_of(config).history().skipped_steps


def test_a_fault_that_strikes_once_is_caught_if_it_spoils_its_step(tmp_path):
    config = config_of(tmp_path, guard={"audit_every": 1000})
    outcome = train_on(config, "ab", 1, 3, explode, "gelu", once=True)
    assert (
        outcome.detail
        == "rank 1 on node b computed wrongly at step 3: it gave two losses for one micro-batch"
    )


@pytest.mark.parametrize(
    ("stage", "precision"),
    [
        (2, "fp32"),
        (3, "bf16"),
        *(
            pytest.param(*one, marks=pytest.mark.long)
            for one in [(0, "fp32"), (0, "bf16"), (1, "bf16"), (1, "fp32"), (2, "fp16")]
        ),
    ],
)
def test_outside_exact_mode_audits_change_nothing_and_bad_data_is_not_a_bad_worker(
    tmp_path, stage, precision
):
    train = {"steps": 5, "precision": precision}
    plain, checked = (
        poisoned(tmp_path, f"every-{every}", stage, nan=[3], train=train, guard={"audit_every": every})
        for every in (None, 2)
    )
    assert [train_locally(config, 2).kind for config in (plain, checked)] == ["finished"] * 2
    assert trajectory(checked) == trajectory(plain)
    assert not audited(plain) and {1, 2, 3, 4} <= {*audited(checked)}


def test_outside_exact_mode_only_an_error_past_the_tolerance_counts(tmp_path):
    config = config_of(tmp_path, train={"exact": False})
    assert train_on(config, "abc", 1, 2, faults=[Fault("pause", 5)]).kind == "paused"
    assert train_on(config, "abc", 1, 6, inflate).kind == "corrupted"
    assert mismatches(config) == [(8, "b", "", 5)]


def test_a_task_that_never_repeats_itself_is_not_taken_for_a_bad_machine(tmp_path):
    config = config_of(tmp_path, task={"type": "tests.support.troubled_tasks:Forgetful"}, train={"steps": 3})
    assert train_on(config, "abc").kind == "finished"
    assert sum("audits are off" in one.text for one in read_progress(run_of(config)).notices) == 1


def test_a_result_from_before_an_amendment_convicts_nobody(tmp_path):
    config = config_of(tmp_path, train={"steps": 8})
    assert train_on(config, "ab", 0, 7).kind == "corrupted"
    assert run_of(config).history().rewinds[0].mismatch.known_answer
    # The first micro-batch stays the same, and has another share of the step's loss.
    amend_run(run_of(config), ["train.global_batch=4"])
    assert train_on(config, "b").kind == "finished"


@pytest.mark.long
def test_an_amendment_acts_again_after_a_failed_audit_has_undone_its_step(tmp_path):
    def amended(name, *defect):
        config = config_of(tmp_path, name, checkpoint={"keep_last": 9})
        train_on(config, "a", faults=[Fault("pause", 6)])
        amend_run(run_of(config), ["optimizer.lr=1e-4", "train.global_batch=6"])
        rewind_run(run_of(config), 2)
        train_on(config, "abc", *defect)
        return config

    calm, rough = amended("calm"), amended("rough", 1, 5)
    assert mismatches(rough) == [(6, "b", "", 2)], "it is caught before the attempt ends for the amendment"
    assert train_on(rough, "ac").kind == "finished"
    assert trajectory(rough) == trajectory(calm)


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "stage", "changes"),
    [
        ("classify", 3, {}),
        ("seq2seq", 2, {"optimizer": {"type": "muon"}}),
        ("dpo", 3, {}),
        ("cocondenser", 1, {}),
        ("sft", 3, {"model": {"name": "base", "lora": {"r": 2, "dropout": 0.1}}}),
        ("retnet", 0, {"train": {"activation_checkpointing": True}}),
    ],
)
def test_each_kind_of_task_passes_its_audits_and_is_not_changed_by_them(tmp_path, recipe, stage, changes):
    if "model" in changes:
        changes = merged(changes, {"model": {"name": save_base_model(tmp_path / "base")}})
    changes = merged(changes, {"train": {"steps": 3, "exact": True}})
    plain, checked = (
        recipe_config(tmp_path, recipe, name=f"every-{n}", stage=stage, guard={"audit_every": n}, **changes)
        for n in (0, 1)
    )
    assert [train_on(config, "ab").kind for config in (plain, checked)] == ["finished"] * 2
    assert audited(checked) == [1, 2, 3]
    assert trajectory(checked) == trajectory(plain)
