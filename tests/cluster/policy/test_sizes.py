from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from elastic.cluster.policy.sizes import Growth, Room, place, slots
from elastic.config.cluster import ClusterConfig


def test_a_node_holds_as_many_workers_as_its_scarcest_resource_allows():
    assert slots({"CPU": 32, "GPU": 4}, {"CPU": 1, "GPU": 1}) == 4
    assert slots({"CPU": 32}, {"CPU": 1, "trainer": 1}) == 0
    assert slots({"CPU": 0.3}, {"CPU": 0.1}) == 3


@given(st.lists(st.integers(0, 8), max_size=6), st.integers(1, 8), st.integers(0, 8), st.integers(8, 20))
def test_a_placement_is_as_large_as_allowed_and_overfills_no_node(sizes, least, more, micro_batches):
    rooms = [Room(f"n{index}", size) for index, size in enumerate(sizes)]
    nodes = place(rooms, ClusterConfig(min_workers=least, max_workers=least + more), micro_batches)
    assert len(nodes) == (min(sum(sizes), least + more, micro_batches) if sum(sizes) >= least else 0)
    assert all(Counter(nodes)[room.node_id] <= room.slots for room in rooms)


def test_workers_stay_where_they_were_unless_that_node_has_failed_them():
    two = ClusterConfig(max_workers=2)
    assert place([Room("new", 4), Room("old", 2, in_use=True)], two, 8) == ["old", "old"]
    assert place([Room("new", 4), Room("old", 2, in_use=True, strikes=1)], two, 8) == ["new", "new"]


def test_a_run_never_grows_to_a_size_that_is_no_faster():
    growth = Growth(patience=0, micro_batches=8)
    assert [size for size in range(1, 9) if growth.is_due(0, 4, size)] == [8]


def test_capacity_must_last_before_the_run_grows_into_it():
    growth = Growth(patience=10, micro_batches=8)
    offers = [(0, 2), (9, 1), (12, 2), (20, 4), (29, 4), (30, 4)]
    assert [growth.is_due(now, 1, possible) for now, possible in offers] == [False] * 5 + [True]


def test_each_growth_that_is_soon_undone_doubles_the_wait_and_a_lasting_one_restores_it():
    growth, now, waits = Growth(patience=10, micro_batches=8), 0, []
    for lasts in (5, 5, 5000, 5):
        began = now
        while not growth.is_due(now, 1, 2):
            now += 1
        waits.append(now - began)
        growth.resized(now, 1, 2)
        now += lasts
        growth.resized(now, 2, 1)
    assert waits == [10, 20, 40, 10]
