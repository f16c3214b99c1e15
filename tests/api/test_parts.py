"""The parts of `elastic.Trainer` that need no worker."""

import json
import pickle
from collections import Counter, deque

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, WeightedRandomSampler
from transformers import TrainerCallback, default_data_collator

from elastic.api.trainer import fingerprints
from elastic.api.trainer.attributes import Attributes
from elastic.api.trainer.batches import Batches
from elastic.api.trainer.optimizer import OptimizerView
from elastic.api.trainer.parcel import Parcel
from elastic.api.trainer.weights import FILE, store_weights, stored_weights
from elastic.errors import DamagedRunError
from elastic.models.cross_entropy import loss_is_cross_entropy
from elastic.runs.storage import Folder
from tests.support import scripts
from tests.support.models import tiny_model

KEYS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
VALUES = st.recursive(
    KEYS | st.sets(KEYS, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3)
    ),
    max_leaves=8,
)


class Keeper(TrainerCallback):
    def __init__(self, patience=1):
        self.patience, self.recent, self.counts, self.shadow = patience, deque(maxlen=2), Counter(), {}


def carried(change, fresh):
    first = Keeper()
    attributes = Attributes([Keeper(), first])
    change(first)
    Attributes([Keeper(), fresh]).load(json.loads(json.dumps(attributes.dump())))
    return attributes.lost


@given(VALUES)
def test_a_plain_attribute_comes_back_as_it_was(value):
    carried(lambda callback: setattr(callback, "value", value), fresh := Keeper())
    assert fresh.value == value and type(fresh.value) is type(value)


def test_collections_keep_their_kind_an_edit_wins_and_a_loss_is_named():
    def change(callback):
        callback.recent.extend([1, 2, 3])
        callback.counts["a"] += 1
        callback.best, callback.mean = np.float32(0.5), torch.ones(2)
        callback.shadow["weight"] = torch.zeros(200, 200)

    assert carried(change, fresh := Keeper(patience=9)) == {"Keeper#2.shadow"}
    assert (fresh.patience, fresh.recent.maxlen, list(fresh.recent)) == (9, 2, [2, 3])
    assert (fresh.counts["a"], fresh.counts["b"], fresh.best, fresh.mean.tolist()) == (1, 0, 0.5, [1, 1])


@pytest.mark.parametrize("change", [{"lr": 1.0}, {"weight_decay": 0.5}, {"betas": (0.5, 0.9)}])
def test_any_change_to_the_optimizers_groups_is_noticed(change):
    view = OptimizerView(torch.optim.AdamW(scripts.Regressor().parameters()).param_groups, [0.1])
    view.show(0.05)
    assert view.get_last_lr() == [0.05] and not view.was_changed()
    view.param_groups[0].update(change)
    view.show(0.04)
    assert view.was_changed()


def test_a_parcel_has_no_weights_and_points_into_the_workers_model():
    model = scripts.model("causal", vocab_size=50_000)
    model(torch.tensor([[1, 2]]), output_hidden_states=True)  # It leaves hooks behind.
    parcel = Parcel.of(model, {"head": model.lm_head, "weight": [model.lm_head.weight]})
    assert len(pickle.dumps(parcel)) < model.lm_head.weight.nbytes / 20
    theirs = parcel.model()
    opened = parcel.open(theirs)
    assert opened["head"] is theirs.lm_head and opened["weight"][0] is theirs.lm_head.weight
    theirs.load_state_dict(model.state_dict(), assign=True)
    assert len(theirs(torch.tensor([[1, 2]]), output_hidden_states=True).hidden_states) == 2


def test_a_data_set_on_disk_arrives_without_its_files(tmp_path):
    datasets.Dataset.from_list(scripts.texts(5)).save_to_disk(folder := str(tmp_path / "set"))
    parcel = Parcel.of(model := scripts.Regressor(), {"rows": datasets.load_from_disk(folder)})
    (tmp_path / "set").rename(tmp_path / "elsewhere")
    assert list(parcel.open(model)["rows"]) == scripts.texts(5)


def test_any_sampler_gives_each_epoch_its_own_order_in_any_process():
    def batches():
        sampler = WeightedRandomSampler([1, 5] * 10, 20, generator=torch.Generator())
        return Batches(DataLoader(scripts.points(20), 4, sampler=sampler), 0, "rows")

    walked, jumped = batches(), batches()
    orders = [[walked.indices(epoch, number) for number in range(5)] for epoch in range(3)]
    assert orders[0] != orders[1] != orders[2]
    assert jumped.indices(2, 3) == orders[2][3]


def test_a_slow_data_set_is_fingerprinted_by_the_same_rows_each_time(monkeypatch):
    def of(rows, earlier=None):
        loader = DataLoader(rows, 2, collate_fn=default_data_collator)
        return fingerprints.fingerprint(Batches(loader, 0, "rows"), earlier, warnings.append)

    warnings, rows = [], scripts.points(200)
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "_SECONDS", 0)
        first = of(rows)
    assert of(rows, first) == first != of([*rows[:2], *rows[:1:-1]], first)
    assert len(warnings) == 1 and "64 of its 200 rows" in warnings[0]


def test_the_first_weights_are_read_by_range_and_a_cut_file_is_named(tmp_path):
    model = scripts.Regressor().bfloat16()
    store_weights(Folder(tmp_path), model)
    read = stored_weights(Folder(tmp_path))["layers.0.weight"].read(5, 11)
    assert torch.equal(read, model.layers[0].weight.flatten()[5:11])
    (tmp_path / FILE).write_bytes((tmp_path / FILE).read_bytes()[:-2])
    with pytest.raises(DamagedRunError, match="not as long as its header says"):
        stored_weights(Folder(tmp_path))


def test_only_a_plain_loss_is_computed_in_chunks():
    balanced, smoothed = tiny_model("mixtral"), tiny_model("gpt2")
    assert loss_is_cross_entropy(balanced) and loss_is_cross_entropy(smoothed)
    balanced.config.output_router_logits = True
    plain = smoothed.loss_function
    smoothed.loss_function = lambda logits, *given, **named: (
        plain(logits, *given, **named) + 1e-4 * logits.max()
    )
    assert not loss_is_cross_entropy(balanced) and not loss_is_cross_entropy(smoothed)
