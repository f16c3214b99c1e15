"""Muon against `torch.optim.Muon`, and on fragments against itself on whole tensors."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from elastic.checkpoint.layout import even_share
from elastic.training.local.processes import run_on_ranks
from elastic.training.optim.matrices import Matrices
from elastic.training.optim.whole_matrices import SENT_PER_OWNED, Matrix, plan_rounds
from tests.support.families import FAMILIES
from tests.support.optimizers import plan_for, small_model, step_theirs, trained
from tests.support.sharded_muon import step_in_every_layout


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("adjust_lr_fn", ["original", "match_rms_adamw"])
def test_it_agrees_with_the_muon_and_the_adamw_of_pytorch(adjust_lr_fn, nesterov):
    options = {"lr": 0.02, "momentum": 0.9, "nesterov": nesterov, "ns_steps": 4, "adjust_lr_fn": adjust_lr_fn}
    expected = small_model()
    hidden = [expected[1].weight, expected[3].weight]
    others = [one for one in expected.parameters() if all(one is not matrix for matrix in hidden)]
    theirs = [
        torch.optim.Muon(hidden, weight_decay=0.1, **options),
        torch.optim.AdamW(others, 0.01, weight_decay=0.1),
    ]
    step_theirs(theirs, expected, range(1, 6))
    config = {"type": "muon", "lr": 0.01, "weight_decay": 0.1, "decay_vectors": True}
    ours = trained(config | {"muon": options | {"precision": "bf16"}})
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), atol=1e-6, rtol=0)

    in_fp32, start = trained(config | {"muon": options})[1].weight, small_model()[1].weight
    assert 0 < (in_fp32 - hidden[0]).norm() < 0.05 * (hidden[0] - start).norm()


def test_fragments_get_the_bits_of_whole_matrices_and_ranks_share_the_work():
    (alone,) = run_on_ranks(step_in_every_layout, 1)
    expected, total = alone["replicated"]
    results = run_on_ranks(step_in_every_layout, 3)
    for layout in alone:
        for fragments, _ in (one[layout] for one in results):
            for (start, found), (_, whole) in zip(fragments, expected, strict=True):
                assert found == whole[start : start + len(found)], layout
        calls = [one[layout][1] for one in results]
        assert sum(calls) == total and min(calls) > 0, layout


@given(
    st.lists(st.tuples(st.integers(2, 30), st.integers(2, 30)), min_size=1), st.integers(1, 9), st.booleans()
)
def test_a_plan_has_each_matrix_once_evenly_and_in_bounded_rounds(shapes, ranks, is_flat):
    matrices = [Matrix(index, 0, *shape) for index, shape in enumerate(shapes)]
    sizes = np.array([one.size for one in matrices])
    if is_flat:
        cuts = np.array([even_share(sizes.sum(), rank, ranks) for rank in range(ranks)])
        ranges = np.array(
            [(cuts - start).clip(0, n) for start, n in zip(sizes.cumsum() - sizes, sizes, strict=True)]
        )
    else:
        ranges = np.array([[even_share(size, rank, ranks) for rank in range(ranks)] for size in sizes])
    rounds = plan_rounds(matrices, ranges, limit := sizes.max())
    assert sorted(matrix for one in rounds for owned in one for matrix in owned) == matrices
    costs = [one.cost for one in matrices]
    loads = [sum(matrix.cost for one in rounds for matrix in one[rank]) for rank in range(ranks)]
    assert max(loads) <= sum(costs) / ranks + max(costs)
    for one in rounds:
        assert all(sum(matrix.size for matrix in owned) <= limit for owned in one)
        held = [
            (rank, matrix.held(ranges), matrix.size) for rank, owned in enumerate(one) for matrix in owned
        ]
        assert (
            np.max(sum(parts for rank, parts, size in held if parts[rank] < size)) <= SENT_PER_OWNED * limit
        )


def built(auto, model_type, **sizes):
    with torch.device("meta"):
        return auto.from_config(AutoConfig.for_model(model_type, **sizes))


def muons(model):
    settings = plan_for(model, {"type": "muon"}).settings
    return {name: one.matrices for name, one in settings.items() if one.matrices}


@pytest.mark.parametrize("family", FAMILIES)
def test_muon_takes_the_matrices_of_the_blocks_and_nothing_else(family):
    model = built(AutoModelForCausalLM, family, **FAMILIES[family])
    in_blocks = {name: one for name, one in model.named_parameters() if ".layers." in name or ".h." in name}
    not_maps = ("bias", "conv1d.weight", "A_log")
    expected = {name for name, one in in_blocks.items() if one.dim() > 1 and not name.endswith(not_maps)}
    routers = {name for name in expected if name.endswith(("mlp.gate.weight", "router.weight"))}
    found = muons(model)
    assert found.keys() == expected - routers
    assert all(math.prod(form[:3]) == in_blocks[name].numel() for name, form in found.items())
    for name, form in found.items():
        if name.endswith(".experts.down_proj"):
            assert (form.count, form.columns if form.transposed else form.rows) == (4, 32)


def test_heads_and_embeddings_are_known_by_their_place_and_not_by_their_names():
    gpt2 = muons(
        built(AutoModelForCausalLM, "gpt2", n_layer=1, n_embd=8, n_head=2, tie_word_embeddings=False)
    )
    assert len(gpt2) == 4 and gpt2["transformer.h.0.mlp.c_fc.weight"] == Matrices(1, 8, 32, transposed=True)
    bert = built(AutoModelForSequenceClassification, "bert", num_hidden_layers=1)
    assert len(muons(bert)) == 6 and all(".layer.0." in name for name in muons(bert))
    adapted = muons(get_peft_model(bert, LoraConfig(task_type="SEQ_CLS", target_modules=["query"])))
    assert [name.split(".")[-3] for name in adapted] == ["lora_A", "lora_B"]
