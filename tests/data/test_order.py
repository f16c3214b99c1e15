"""The order of the samples across amendments."""

import random
from collections import Counter, defaultdict

import pytest

from elastic.data.order import shuffles
from elastic.data.order.carry import Mix, Source, carry
from elastic.data.order.position import Position
from elastic.data.plan import permuted

SEED = 5


def mix(sizes, mixing="concatenate", batch=4, weights=None, seq_len=0):
    sources = [Source(name, name, size, weights and weights[name]) for name, size in sizes.items()]
    return Mix(sources, mixing, batch, seq_len)


def random_mix(rng, pool, mixings):
    sizes = {name: pool[name] for name in rng.sample(sorted(pool), rng.randint(1, len(pool)))}
    mixing = rng.choice(mixings)
    weights = {name: rng.choice([0.1, 1, 2.5]) for name in sizes} if mixing == "weight" else None
    return mix(sizes, mixing, rng.randint(1, 6), weights)


def stages(*legs):
    """Each leg is a mix and its number of steps. Yields each one's mix, plan and steps."""
    position, before, step = Position(sizes=[one.size for one in legs[0][0].sources]), legs[0][0], 0
    for after, steps in legs:
        position = Position.model_validate_json(
            carry(SEED, position, before, after, step)[0].model_dump_json()
        )
        yield after, after.plan(SEED, position), range(step + 1, step + steps + 1)
        before, step = after, step + steps


def drawn(*legs):
    return [
        (one.sources[ref.source].name, ref.epoch, ref.index)
        for one, plan, steps in stages(*legs)
        for step in steps
        for ref in plan.step(step)
    ]


@pytest.fixture(autouse=True)
def _short_strides(monkeypatch):
    monkeypatch.setattr(shuffles, "_SHORTEST_STRIDE", 7)


@pytest.mark.parametrize("mixings", [["concatenate", "weight"], ["concatenate", "weight", "size"]])
def test_no_sample_is_repeated_or_skipped_across_any_amendments(mixings):
    for seed in range(150):
        rng = random.Random(seed)
        pool = {name: rng.randint(6, 60) for name in "abcd"}
        legs = [(random_mix(rng, pool, mixings), rng.randint(1, 25)) for _ in range(rng.randint(2, 6))]
        by_set = defaultdict(list)
        for name, epoch, index in drawn(*legs):
            by_set[name].append((epoch, index))
        # Mixed by size, a pass leaves out less than a batch, as it does with no amendment.
        spare = max([one.global_batch - 1 for one, _ in legs if one.mixing == "size"], default=0)
        for name, samples in by_set.items():
            epochs = [epoch for epoch, _ in samples]
            assert len(set(samples)) == len(samples) and epochs == sorted(epochs), seed
            assert all(0 <= index < pool[name] for _, index in samples), seed
            assert all(epochs.count(done) >= pool[name] - spare for done in range(epochs[-1])), seed


def test_a_step_is_the_same_in_parts_and_knows_its_one_source():
    for seed in range(60):
        rng = random.Random(seed)
        pool = {name: rng.randint(6, 30) for name in "abc"}
        legs = [(random_mix(rng, pool, ["concatenate", "weight", "size"]), 9) for _ in range(3)]
        for one, plan, steps in stages(*legs):
            for step in steps:
                whole = plan.step(step)
                sources = {ref.source for ref in whole}
                assert plan.step(step, range(1, one.global_batch, 2)) == whole[1::2]
                assert plan.source_of(step) == (min(sources) if len(sources) == 1 else None)
                assert one.mixing != "size" or len(sources) == 1


@pytest.mark.parametrize("weights", [None, {"a": 1, "b": 3}])
def test_another_batch_size_leaves_the_stream_of_samples_as_it_was(weights):
    def at(batch):
        return mix({"a": 23, "b": 41}, "weight" if weights else "concatenate", batch, weights)

    assert drawn((at(4), 5), (at(10), 4), (at(3), 20)) == drawn((at(4), 30))


@pytest.mark.parametrize("sizes", [{"a": 40}, {"a": 40, "b": 32}])
@pytest.mark.parametrize("mixing", ["concatenate", "size"])
def test_a_set_gives_the_rest_of_its_pass_in_the_order_that_it_would_have(sizes, mixing):
    def first_pass(samples):
        return [index for name, epoch, index in samples if (name, epoch) == ("a", 0)]

    weighted = mix({"c": 9, "a": 40}, "weight", 5, {"a": 2, "c": 1})
    assert first_pass(drawn((mix(sizes, mixing), 3), (weighted, 30))) == first_pass(
        drawn((mix(sizes, mixing), 30))
    )


def test_new_weights_hold_from_the_next_step():
    def weighted(a, b):
        return mix({"a": 500, "b": 500}, "weight", 10, {"a": a, "b": b})

    samples = drawn((weighted(1, 1), 3), (weighted(1, 4), 1))
    assert Counter(name for name, *_ in samples[30:]) == {"a": 2, "b": 8}


def test_an_added_set_joins_the_epoch_that_is_under_way():
    legs = (mix({"a": 20, "b": 12}), 3), (mix({"a": 20, "b": 12, "c": 8}), 17)
    assert sorted(drawn(*legs)[:40]) == [
        (name, 0, index) for name, size in {"a": 20, "b": 12, "c": 8}.items() for index in range(size)
    ]
    *_, (_, plan, steps) = stages(*legs)
    assert [step for step in steps if plan.ends_epoch(step)] == [10, 20]
    assert [plan.steps_for(epochs) for epochs in (1, 1.5, 2)] == [10, 15, 20]


def test_a_renamed_set_goes_on_and_one_with_other_tokens_starts_afresh():
    before = mix({"train": 30})
    after = Mix([Source("web", "train", 30), Source("train", "other", 10)], "concatenate", 4)
    position, notes = carry(SEED, Position(sizes=[30]), before, after, 3)
    assert [one.drawn for one in position.sets] == [12, 0]
    assert len(notes) == 1 and "set train has other tokens" in notes[0]


def test_a_set_that_is_cut_anew_begins_a_pass_and_keeps_the_epochs_done():
    before, after = mix({"a": 40}, seq_len=8), mix({"a": 20}, seq_len=16)
    position, notes = carry(SEED, Position(sizes=[40]), before, after, 4)
    assert "first 40% of its present pass" in notes[0]
    assert after.plan(SEED, position).steps_for(1) == 4 + 3
    assert sorted(drawn((before, 4), (after, 5))[16:]) == [("a", 1, index) for index in range(20)]


@pytest.mark.parametrize("size", [1, 5, 64, 65, 1000, 10**7])
def test_a_range_is_permuted_as_its_indexes_are(size):
    start = max(0, size - 200)
    expected = [permuted(index, size, 2**63 + 11) for index in range(start, size)]
    assert shuffles.permuted_range(start, size, size, 2**63 + 11).tolist() == expected
