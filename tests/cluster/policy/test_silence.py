from elastic.cluster.policy.silence import SilenceWatch
from elastic.config.cluster import ClusterConfig

TIMEOUT = ClusterConfig().silence_timeout


def first_alarm(ticks, heard):
    watch = SilenceWatch(0.0, ["a", "b"], TIMEOUT)
    return next(((now, silent) for now in ticks if (silent := watch.observe(now, heard(now)))), None)


def quarters(start, end):
    return [tick / 4 for tick in range(4 * start + 1, 4 * end + 1)]


def test_a_node_that_falls_silent_is_named_within_ten_seconds():
    now, silent = first_alarm(quarters(0, 60), lambda now: {"a", "b"} if now <= 20 else {"a"})
    assert silent == ["b"] and 20 + TIMEOUT <= now < 30


def test_a_node_that_answers_late_is_not_silent():
    assert first_alarm(quarters(0, 600), lambda now: {"a", "b"} if now % (TIMEOUT - 1) == 0 else ()) is None


def test_a_driver_that_stood_still_blames_no_node():
    ticks = [*quarters(0, 10), *quarters(300, 320)]
    assert first_alarm(ticks, lambda now: () if 10 < now < 303 else {"a", "b"}) is None
