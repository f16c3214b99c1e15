import pytest

from elastic.cluster.policy.bad_nodes import SlowNodes, WrongNodes
from elastic.cluster.policy.strikes import Strikes
from elastic.runs.audits import Fingerprint, KnownAnswer, Mismatch

ANSWER = KnownAnswer(
    step=5, fingerprint=Fingerprint(question="", kernels="", bits="", loss=1, norm=1, sketch=[])
)


def room(strikes, nodes, least=1, most=3, now=0):
    def without(leaving):
        left = [node for node in nodes if node not in leaving and not strikes.is_shunned(node, now)]
        return left[:most] if len(left) >= least else []

    return without


@pytest.mark.parametrize(
    ("slowdowns", "nodes", "least", "expected"),
    [
        ({1: 1.4}, "abcd", 1, ["b"]),
        ({1: 1.4}, "abc", 1, []),
        ({1: 3}, "abc", 1, ["b"]),
        ({1: 3}, "abc", 3, []),
        ({0: 3, 1: 3}, "abcde", 3, ["a", "b"]),
        ({0: 3, 1: 3}, "abcd", 3, []),
        ({0: 1.4, 1: 5}, "abc", 1, ["b"]),
    ],
)
def test_a_node_is_left_only_if_the_step_gets_shorter(slowdowns, nodes, least, expected):
    strikes = Strikes(0)
    assert SlowNodes(strikes, 6).leave(0, slowdowns, "abc", room(strikes, nodes, least)) == expected
    assert [node for node in nodes if strikes.is_shunned(node, 1)] == expected


def test_a_node_that_is_slow_again_stays_out_twice_as_long():
    slow = SlowNodes(strikes := Strikes(0), 6)
    for now, spell in [(0, 1800), (2000, 3600)]:
        assert slow.leave(now, {1: 3}, "abc", room(strikes, "abcd", now=now)) == ["b"]
        assert strikes.is_shunned("b", now + spell - 1) and not strikes.is_shunned("b", now + spell)


def test_slowness_that_follows_a_rank_to_its_new_node_moves_nothing_more():
    slow = SlowNodes(strikes := Strikes(0), 6)
    assert slow.leave(0, {0: 3}, "abc", room(strikes, "abcde")) == ["a"]
    assert slow.leave(60, {0: 3}, "bcd", room(strikes, "abcde")) == []
    assert slow.leave(60, {2: 3}, "bcd", room(strikes, "abcde")) == ["d"]


def auditing(nodes):
    wrong = WrongNodes(strikes := Strikes(0))

    def fail(culprits="", suspects="", back_to=4, **known):
        mismatch = Mismatch(step=9, culprits=[*culprits], suspects=[*suspects], **known)
        goes_on = wrong.note(mismatch, back_to, room(strikes, nodes, most=2), nodes)
        return goes_on and "".join(node for node in nodes if strikes.is_shunned(node, 1e9))

    return fail, strikes


def test_a_convicted_node_is_shunned_and_the_second_time_barred():
    fail, strikes = auditing("abc")
    assert (fail("b"), strikes.barred) == ("b", set())
    assert (fail("b"), strikes.barred) == ("b", {"b"})


def test_the_only_node_gets_three_tries_at_one_step():
    fail, strikes = auditing("a")
    assert [fail("a", back_to=step) for step in (4, 4, 8, 8, 8)] == ["", "", "", "", False]
    assert not strikes.barred


def test_a_spare_settles_a_dispute_that_the_known_answer_has_not():
    fail, _ = auditing("abc")
    assert fail(suspects="ab", known_answer=ANSWER) == ""
    assert fail(suspects="ab", known_answer=ANSWER) == "a"
    assert fail(suspects="bc") == "b", "the node that is in both disputes is the bad one"


def test_a_dispute_that_nothing_can_settle_ends_the_run():
    fail, _ = auditing("ab")
    assert [fail(suspects="ab") for _ in range(3)] == ["", "", False]
