"""Who is blamed, and how far back the run is sure."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic.checkpoint.manifest import Retention
from elastic.checkpoint.offer import Commit
from elastic.checkpoint.policy import reasons_to_keep
from elastic.runs.audits import Fingerprint
from elastic.runs.events import Adopted
from elastic.runs.history import History, JournalEntry
from elastic.training.audit.fingerprints import Standard
from elastic.training.audit.trail import Trail
from elastic.training.audit.verdict import Opinion, judge
from elastic.training.run_state import RunState

EXACT = Standard(exact=True, tolerance=1e-3)


def result(bits, size=1.0, kernels="one kind"):
    return Fingerprint(question="q", kernels=kernels, bits=bits, loss=1.0, norm=size, sketch=[size, 0.0])


def blamed(answers, nodes, known=None):
    opinions = [Opinion(rank, result(bits)) for rank, given in enumerate(answers) for bits in given]
    finding = judge(opinions, nodes, EXACT.agree, known and result(known))
    return finding and (finding.culprits, finding.suspects)


@pytest.mark.parametrize(
    ("answers", "nodes", "known", "expected"),
    [
        ("xxx", "abc", None, None),
        ("xyx", "abc", None, ((1,), ())),
        ("xyxx", "aabb", None, ((1,), ())),
        ("yyyxx", "aaabc", None, ((0, 1, 2), ())),
        ("yyyx", "aaab", None, ((), (0, 1, 2, 3))),
        ("xy", "ab", None, ((), (0, 1))),
        ("xy", "ab", "y", ((0,), ())),
        (["xx", "yz"], "ab", None, ((1,), ())),
        ("y", "a", "x", ((0,), ())),
        ("yy", "ab", "x", None),
    ],
)
def test_nodes_outvote_nodes_and_a_tie_needs_other_evidence(answers, nodes, known, expected):
    assert blamed(answers, nodes, known) == expected


def test_bits_are_compared_only_between_machines_of_one_kind():
    assert not EXACT.agree(result("x"), result("y"))
    assert EXACT.agree(result("x"), result("y", 1.0005, "another"))
    assert not EXACT.agree(result("x"), result("y", 1.002, "another"))
    assert not EXACT.agree(result("x"), result("x", math.nan))


def kept(commits, clean_step):
    reasons = reasons_to_keep(commits, Retention(keep_best=1, keep_last=1, clean_step=clean_step))
    return [one for one in commits if one.step in reasons]


@given(st.integers(1, 9), st.integers(1, 40), st.dictionaries(st.integers(1, 50), st.floats(1, 2)))
def test_going_back_finds_a_checkpoint_from_before_the_fault_and_the_best_so_far(every, bad_from, scores):
    trail, commits, step = Trail.resume(every, RunState({}), [], History()), [], 1
    while not (trail.is_due(step) and step >= bad_from):
        if trail.is_due(step):
            trail.passed(step)
        if step in scores:
            trail.saving(step)
            falsely_good = Commit("", step, scores[step] * (step < bad_from), ranked=True)
            commits = kept([*commits, falsely_good], trail.clean_step)
        step += 1
    clean, steps = trail.clean_step, {one.step for one in commits}
    assert step < bad_from + every and clean < bad_from
    assert clean >= max((one for one in scores if one < bad_from - every), default=0)
    if clean:
        assert {clean, min((score, at) for at, score in scores.items() if at <= clean)[1]} <= steps


def test_a_run_never_goes_back_past_a_checkpoint_that_it_cannot_do_without():
    def clean(stored, checkpoints, *events):
        journal = History(JournalEntry(generation=1, event=event) for event in events)
        return Trail.resume(4, RunState({"audits": stored}), checkpoints, journal).clean_step

    assert clean({"saved": 20, "clean": 10}, [10, 20]) == 10
    assert clean(None, [10, 20]) == 20, "audits were off until now"
    assert clean({"saved": 20, "clean": 10}, [5, 20]) == 20, "it was deleted after a later audit"
    assert clean({"saved": 20}, [20], Adopted(how="fork", source="parent", step=20)) == 20
