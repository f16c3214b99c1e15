"""Strikes, placement and retries together, as the supervisor joins them."""

from elastic.cluster.policy.retries import Failure, Retries
from elastic.cluster.policy.sizes import Room, place
from elastic.cluster.policy.strikes import Strikes
from elastic.errors import TrainingFailedError
from tests.support.configs import minimal_config


def attempts(nodes, broken, *overrides):
    """Each attempt's nodes, and the error that ended the run. The first broken node of an attempt raises."""
    config = minimal_config("cluster.max_workers=8", *overrides)
    strikes, retries, tried = Strikes(config.cluster.avoid_node_for), Retries(config, 0), []

    def placement(among):
        rooms = [Room(one, 1, False, strikes.total[one], strikes.is_shunned(one, 0)) for one in among]
        return sorted(place(rooms, config.cluster, 8))

    while True:
        tried.append("".join(placement(nodes)))
        culprit = next((one for one in tried[-1] if one in broken), None)
        if culprit is None:
            return tried, None
        strikes.blame(culprit, 0)
        avoidable = strikes.is_shunned(culprit, 0) and bool(placement(set(nodes) - {culprit}))
        failure = Failure("exception", "raised", step=0, origin="Error a.py:1", node_id=culprit)
        if isinstance(verdict := retries.judge(failure, avoidable=avoidable), Exception):
            return tried, type(verdict)


def test_a_run_goes_on_without_a_node_that_raises_twice():
    assert attempts("abc", broken="b") == (["abc", "abc", "ac"], None)


def test_an_exception_that_follows_the_run_to_another_node_ends_it():
    assert attempts("abcd", broken="abcd") == (["abcd", "abcd", "bcd"], TrainingFailedError)


def test_a_repeat_is_final_where_the_node_cannot_or_may_not_be_left_out():
    for setting in ("cluster.min_workers=2", "cluster.avoid_node_for=0"):
        assert attempts("ab", "b", setting) == (["ab", "ab"], TrainingFailedError)


def test_shunned_nodes_are_used_only_to_reach_the_minimum():
    cluster = minimal_config("cluster.min_workers=2", "cluster.max_workers=8").cluster
    rooms = [
        Room("worst", 1, strikes=3, shunned=True),
        Room("bad", 1, strikes=2, shunned=True),
        Room("good", 1),
    ]
    assert place(rooms, cluster, 8) == ["good", "bad"]


def test_failures_with_progress_between_them_shun_no_node():
    strikes = Strikes(100)
    for _ in range(5):
        strikes.note_progress()
        strikes.blame("a", 0)
    assert not strikes.is_shunned("a", 0)


def test_a_node_stays_out_while_the_run_moves_on_and_for_longer_the_next_time():
    strikes = Strikes(100)
    for now, back in [(0, 100), (1000, 1200)]:
        strikes.blame("a", now)
        strikes.blame("a", now)
        strikes.note_progress()
        assert strikes.is_shunned("a", back - 1) and not strikes.is_shunned("a", back)
