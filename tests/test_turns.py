"""The clock that the benchmarks compare jobs by."""

import time
from contextlib import closing

import pytest

from benchmarks.turns import Player


def test_a_time_outside_a_jobs_turns_is_an_error():
    with closing(Player(time.time)) as player:
        player.play(until=lambda: False)
        during = player.result()
        assert player.own_time([during])[0] > 0
        with pytest.raises(RuntimeError, match="1 of 2 steps ended outside"):
            player.own_time([during, during + 3600])
