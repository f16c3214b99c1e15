"""The chunked loss against the plain one."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from elastic.models import cross_entropy
from elastic.models.cross_entropy import chunked_cross_entropy, scored_pass


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("logits_per_chunk", [50, 400, 10**6])
def test_loss_and_gradients_are_those_of_cross_entropy(monkeypatch, dtype, tolerance, logits_per_chunk):
    monkeypatch.setitem(cross_entropy._LOGITS_PER_CHUNK, "cpu", logits_per_chunk)
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in [(23, 8), (50, 8), (50,)]]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    targets = torch.randint(50, (23,)).masked_fill(torch.arange(23) % 4 == 0, -100)

    loss = chunked_cross_entropy(*inputs, targets)
    expected = F.cross_entropy(F.linear(*exact), targets, reduction="sum")

    assert loss.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    pairs = zip(
        torch.autograd.grad(0.3 * loss, inputs), torch.autograd.grad(0.3 * expected, exact), strict=True
    )
    for got, wanted in pairs:
        torch.testing.assert_close(got.double(), wanted, atol=tolerance, rtol=0)


SMALL = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GATED = {"intermediate_size": 16, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "settings", "chunked"),
    [
        ("gpt2", {}, True),
        ("phi", GATED, True),
        ("gemma2", GATED | {"head_dim": 8, "final_logit_softcapping": 0.1}, False),
        ("granite", GATED | {"logits_scaling": 8.0}, False),
    ],
)
def test_it_is_the_models_own_loss_even_where_logits_are_capped_or_scaled(model_type, settings, chunked):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL, **settings)).train()
    tokens = torch.randint(64, (2, 9))
    torch.manual_seed(1)
    ours = scored_pass(model, tokens, input_ids=tokens)[0] / 16
    torch.manual_seed(1)
    theirs = model(tokens, labels=tokens).loss
    assert cross_entropy._takes_shortcut[model] == chunked
    torch.testing.assert_close(ours, theirs)
    parameters = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(theirs, parameters))
