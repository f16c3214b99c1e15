import json
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from elastic.cluster.drill.comparison import compare, compare_kept
from elastic.cluster.drill.run import drill
from elastic.cluster.drill.schedule import BASIC_KINDS, TAKE_A_NODE, draw_faults, first_step, steps_needed
from elastic.config.load import load_config
from elastic.errors import ConfigError
from tests.support.runs import tiny_config
from tests.support.staging import elastic


def run_drill(tmp_path, *options, **changes):
    path = tmp_path / "run.yaml"
    path.write_text(yaml.safe_dump(tiny_config(tmp_path, **changes)))
    done = elastic("drill", path, "--json", "--keep", tmp_path / "drill", *options)
    assert done.stdout, done.stderr
    return done, json.loads(done.stdout)


@pytest.mark.ray
def test_the_drill_passes_with_equal_digests_after_one_fault_of_each_kind(tmp_path):
    done, report = run_drill(
        tmp_path,
        stage=3,
        train={"exact": True, "global_batch": 6},
        cluster={"max_workers": 2, "hang_timeout": 6},
    )
    assert done.returncode == 0, done.stderr
    assert report["comparison"]["same_digest"] and report["comparison"]["largest_difference"] == 0
    recoveries = {one["fault"]["kind"]: one for one in report["recoveries"]}
    assert {kind: one["reasons"] for kind, one in recoveries.items()} == {
        "kill_worker": ["worker_lost"],
        "kill_node": ["node_lost"],
        "drain": ["preempted"],
        "freeze": ["hang"],
        "add_node": ["grow"],
        "kill_driver": ["driver_lost"],
        "corrupt": ["worker_lost"],
    }
    assert recoveries["drain"]["steps_lost"] == recoveries["add_node"]["steps_lost"] == 0
    assert recoveries["corrupt"]["steps_lost"] > 0
    from_storage = {kind for kind, one in recoveries.items() if one["restored_from"] == "storage"}
    assert from_storage - {"drain"} == {"kill_driver", "corrupt"}
    assert all(kind in done.stderr for kind in BASIC_KINDS) and "PASS" in done.stderr
    assert not (tmp_path / "runs").exists(), "the config's own storage is left alone"


@pytest.mark.ray
def test_the_drill_fails_a_task_that_cannot_be_resumed(tmp_path):
    task = {"type": "tests.support.troubled_tasks:Forgetful"}
    done, report = run_drill(tmp_path, "--faults", 1, "--nodes", 1, task=task)
    assert (done.returncode, report["passed"]) == (1, False)
    assert "the losses differ" in report["problems"][0] and "FAIL" in done.stderr


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"steps": 20}, "7 faults need a run of 30 steps"),
        ({}, {"nodes": 8}, "a step has 7 micro-batches"),
        ({"data": {"train": ["s3://bucket/corpus.txt"]}}, {}, "the drill is offline"),
    ],
)
def test_a_drill_that_cannot_work_is_refused_before_ray_starts(tmp_path, changes, options, message):
    with pytest.raises(ConfigError, match=message):
        drill(load_config(tiny_config(tmp_path, **changes)), tmp_path, on_stage=pytest.fail, **options)


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(0, 50), st.integers(1, 3), st.integers(0, 2))
def test_a_schedule_is_seeded_fits_the_run_and_adds_nodes_only_where_one_is_missing(
    seed, count, slack, least, more
):
    nodes, steps = range(least, least + more + 1), steps_needed(count, 4) + slack
    faults = draw_faults(seed, count, steps, 4, nodes)
    assert faults == draw_faults(seed, count, steps, 4, nodes)
    at = [fault.step for fault in faults]
    assert len(at) == count and at == sorted(set(at)) and first_step(4) <= at[0] <= at[-1] < steps - 1
    present = nodes[-1]
    for fault in faults:
        present = max(least, present + (fault.kind == "add_node") - (fault.kind in TAKE_A_NODE))
        assert present in nodes
    if more and count == len(BASIC_KINDS):
        assert {fault.kind for fault in faults} == set(BASIC_KINDS)


ROWS = [
    {"step": 1, "loss": 2.0, "lr": 0.1, "tokens": 8},
    {"step": 2, "loss": 1.0, "lr": 0.1, "eval_loss": 1.5},
]


@pytest.mark.parametrize(
    ("rough", "digest", "problem"),
    [
        (ROWS[:1], "a", "different steps"),
        ([ROWS[0] | {"lr": 0.2}, ROWS[1]], "a", "`lr` differs, first at step 1"),
        ([ROWS[0], ROWS[1] | {"eval_loss": 1.5000001}], "a", "losses differ by more than 0, first at step 2"),
        ([ROWS[0] | {"loss": None}, ROWS[1]], "a", "losses differ"),
        (ROWS, "b", "final states differ"),
    ],
)
def test_in_exact_mode_any_difference_is_a_mismatch(rough, digest, problem):
    [found] = compare(ROWS, rough, ("a", digest), tolerance=0, exact=True).problems
    assert problem in found


@pytest.mark.parametrize(
    ("rough", "problem"),
    [
        ("4 best a, 8 last b, 12 last c", None),
        ("4 best a, 11 last x, 12 last c", None),
        ("4 best a, 8 every b, 11 last x, 12 last c", None),
        ("4 best a, 8 last b, 11 clean x, 12 last c", "the kept checkpoints differ"),
        ("4 best a, 12 last c", "the kept checkpoints differ"),
        ("6 best x, 8 last b, 12 last c", "the kept checkpoints differ"),
        ("4 best x, 8 last b, 12 last c", "the checkpoints of step 4 differ"),
    ],
)
def test_the_kept_checkpoints_must_agree_but_for_the_save_of_a_stop(rough, problem):
    def kept(text):
        fields = map(str.split, text.split(","))
        return [
            SimpleNamespace(step=int(step), kept_for=[why], digest=digest) for step, why, digest in fields
        ]

    found = compare_kept(kept("4 best a, 8 last b, 12 last c"), kept(rough))
    assert [one.partition(":")[0] for one in found] == [problem] * bool(problem)


def test_outside_exact_mode_rounding_passes_and_is_still_reported():
    comparison = compare(
        ROWS, [ROWS[0] | {"loss": 2.00001}, ROWS[1]], ("a", "b"), tolerance=1e-4, exact=False
    )
    assert (comparison.problems, comparison.at_step, comparison.same_digest) == ([], 1, False)
    assert comparison.largest_difference == pytest.approx(1e-5)
