"""The rules of the copies in memory. tests/training/test_memory.py has real runs go on from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic.checkpoint.memory.copies import Inventory
from elastic.checkpoint.memory.format import Header
from elastic.checkpoint.memory.node import NodeMemory
from elastic.checkpoint.memory.pace import BUDGET, Pace, Timing, steps_between
from elastic.checkpoint.memory.twins import SLOTS, bytes_by_node, survives, twin_holders
from elastic.runs.events import Restored, Rewound
from elastic.runs.history import History, JournalEntry

placements = st.lists(st.sampled_from("abcde"), min_size=1, max_size=24)
seconds = st.floats(1e-3, 1e3)


@given(placements)
def test_every_twin_is_on_another_node_so_that_any_one_node_may_go(nodes):
    holders = twin_holders(nodes)
    if len(set(nodes)) == 1:
        assert set(holders) == {None} and not survives(nodes, nodes[:1])
    else:
        assert all(nodes[holder] != node for node, holder in zip(nodes, holders, strict=True))
        assert all(survives(nodes, [node]) for node in nodes)
        assert not survives(nodes, [nodes[0], nodes[holders[0]]])
    assert survives(nodes, [])


@given(st.integers(2, 64), st.integers(1, 8), st.integers(1, 10**10))
def test_on_equal_nodes_a_rank_holds_one_twin_however_many_nodes_there_are(count, each, share):
    nodes = [f"node{rank // each}" for rank in range(count * each)]
    assert sorted(twin_holders(nodes)) == [*range(len(nodes))]
    assert set(bytes_by_node(nodes, [share] * len(nodes)).values()) == {2 * SLOTS * each * share}


@given(seconds, seconds, seconds)
def test_copies_are_as_frequent_as_the_budget_and_their_flight_allow(cost, flight, step):
    every, needed = steps_between(Timing(cost, flight, step)), max(cost / BUDGET, flight)
    assert every * step >= needed * (1 - 1e-9)
    assert (every - 1) * step <= needed * (1 + 1e-9)


@pytest.mark.parametrize(("setting", "every"), [("auto", 4), (50, 50)])
def test_the_pace_is_set_after_the_first_copies_and_one_slow_copy_does_not_move_it(setting, every):
    pace, seen = Pace(setting), []
    for cost in (5, 0.1, 0.1, 0.1, 9):
        seen.append(pace.every)
        pace.observe(Timing(cost=cost, flight=0.1, step=1))
    assert [*seen, pace.every] == [1, 1, 1, 1, every, every]


def holding(*copies):
    """Each is a step and a writer, of two, in attempt 1."""
    memory = NodeMemory()
    for step, writer in copies:
        (path,) = memory.create({f"{step}-{writer}": 1024}).values()
        sizes = {"image_bytes": 0, "note_bytes": [], "note_checksums": []}
        with open(path, "r+b") as file:
            file.write(Header(attempt=1, step=step, writer=writer, writers=2, **sizes).encode())
    return memory


def test_only_a_step_that_every_rank_copied_and_that_is_still_the_run_counts():
    memories = {"a": holding((4, 0), (5, 0), (5, 1), (6, 0)), "b": holding((4, 1), (5, 1), (7, 1))}
    inventory = Inventory(memories)
    rewound = History([JournalEntry(generation=1, event=Rewound(attempt=1, step=4))])
    assert [one.step for one in inventory.copies(History().on_lineage)] == [5, 4]
    assert [one.step for one in inventory.copies(rewound.on_lineage)] == [4]
    inventory.release(but=inventory.copies(rewound.on_lineage))
    assert [[*memory.files()] for memory in memories.values()] == [["4-0"], ["4-1"]]
    inventory.release()


def test_after_a_restore_from_memory_the_steps_stand_and_a_late_commit_does_not():
    restored = Restored(attempt=2, step=9, checkpoint="newest", workers=[], saved_step=4)
    history = History([JournalEntry(generation=1, event=restored)])
    assert [step for step in (4, 5, 9, 10) if history.on_lineage(1, step)] == [4, 5, 9]
    assert [step for step in (4, 5, 9, 10) if history.saved_on_lineage(1, step)] == [4]
    assert history.durable_step == 4
