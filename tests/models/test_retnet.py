import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from elastic.models.retnet import RetNetConfig, RetNetForCausalLM, retention
from elastic.models.retnet.modeling_retnet import CACHE

CPU = torch.device("cpu")
architectures = pytest.mark.parametrize("architecture", ["gated", "classic"])


def tiny_retnet(architecture="gated", **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = RetNetConfig(architecture=architecture, chunk_size=5, initializer_range=0.3, **sizes, **changes)
    return RetNetForCausalLM(config).eval()


def tokens(*shape):
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("classic", [False, True])
def test_retention_is_the_decayed_sum_of_rotated_products(classic):
    heads, length, width = 3, 11, 8
    q, k, v = torch.randn(3, 1, heads, length, width, generator=torch.Generator().manual_seed(0))
    gammas = [1 - 1 / 32, 1 - 1 / 128, 1 - 1 / 512] if classic else [1 - 1 / 32, 1 - 1 / 64, 1 - 1 / 128]
    pair = torch.arange(width // 2)
    theta = 10000 ** (-pair / (width / 2 - 1))
    fading = (2 * pair + 0.4 * width) / (1.4 * width) if classic else torch.ones(width // 2)
    complex_q, complex_k = (torch.view_as_complex(part[0].unflatten(-1, (-1, 2))) for part in (q, k))
    expected = torch.zeros(heads, length, width)
    for h, gamma in enumerate(gammas):
        for n in range(length):
            for m in range(n + 1):
                turn = torch.polar(fading ** ((n - m) / 512), (n - m) * theta)
                score = (complex_q[h, n] * complex_k[h, m].conj() * turn).real.sum()
                expected[h, n] += gamma ** (n - m) * score * v[0, h, m]

    angles = retention.rotation_angles(0, length, width, CPU)
    decay = retention.decay_rates(heads, width, classic, CPU)
    output, _ = retention.parallel(retention.rotate(q, angles), retention.rotate(k, angles), v, decay, None)
    torch.testing.assert_close(output[0], expected, atol=2e-5, rtol=1e-5)


@architectures
@pytest.mark.parametrize("form", ["chunkwise", "recurrent"])
def test_the_three_forms_agree_in_logits_state_and_gradients(architecture, form):
    model, ids = tiny_retnet(architecture).double(), tokens(2, 23)

    def run(form):
        output = model(ids, labels=ids, form=form)
        return output.logits, output[CACHE].layers, torch.autograd.grad(output.loss, list(model.parameters()))

    torch.testing.assert_close(run(form), run("parallel"), atol=1e-5, rtol=1e-4)


@architectures
def test_a_sequence_can_go_on_from_its_state(architecture):
    model, ids = tiny_retnet(architecture), tokens(2, 20)
    rest = model(ids[:, 7:], cache=model(ids[:, :7])[CACHE])
    torch.testing.assert_close(rest.logits, model(ids).logits[:, 7:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_the_base_model_takes_its_state_under_either_name(name):
    model, ids = tiny_retnet("gated").model, tokens(2, 20)
    rest = model(ids[:, 7:], **{name: model(ids[:, :7])[CACHE]}).last_hidden_state
    torch.testing.assert_close(rest, model(ids).last_hidden_state[:, 7:], atol=1e-4, rtol=1e-4)


@architectures
def test_padding_is_masked_by_position_not_by_id(architecture):
    model, ids = tiny_retnet(architecture, pad_token_id=0, eos_token_id=0), tokens(1, 9)
    ids[0, 3] = 0
    padded = torch.cat([torch.zeros(1, 4, dtype=torch.long), ids], dim=1)
    output = model(padded, attention_mask=(torch.arange(13) >= 4)[None])
    torch.testing.assert_close(output.logits[:, 4:], model(ids).logits, atol=1e-4, rtol=1e-4)
    output.logits[:, 4:].square().sum().backward()
    assert model.model.embed_tokens.weight.grad[0].abs().sum() > 0


@architectures
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_feeds_one_token_at_a_time_and_matches_rereading_the_text(architecture, beams):
    model, ids = tiny_retnet(architecture, pad_token_id=0), tokens(2, 6)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    settings = {"attention_mask": mask, "max_new_tokens": 8, "num_beams": beams, "do_sample": False}
    reread = model.generate(ids, use_cache=False, **settings)
    fed = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[1]))
    assert torch.equal(model.generate(ids, **settings), reread)
    assert fed == [6] + [1] * 7


def test_slow_decays_survive_bf16():
    decay = retention.decay_rates(10, 2, False, CPU)
    ones = torch.ones(1, 10, 4096, 2, dtype=torch.bfloat16)
    first_only = ones * (torch.arange(4096) == 0)[:, None]
    _, state = retention.chunkwise(ones, first_only, ones, decay, None, 64)
    assert state[0, 9, 0, 0].item() == pytest.approx((1 - 2**-14) ** 4095, rel=1e-2)


def test_activation_checkpointing_gives_the_same_gradients_with_dropout():
    model, ids = tiny_retnet(dropout=0.2).train(), tokens(2, 12)

    def gradients():
        torch.manual_seed(3)
        return torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))

    plain = gradients()
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(), plain, atol=0, rtol=0)


@architectures
def test_a_saved_model_loads_with_every_key(architecture, tmp_path):
    model, ids = tiny_retnet(architecture), tokens(1, 8)
    model.save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(loaded(ids).logits, model(ids).logits)


def test_a_saved_model_generates_where_elastic_is_not_installed(tmp_path, monkeypatch):
    model = tiny_retnet()
    model.save_pretrained(tmp_path / "model")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    script = (
        "import sys; sys.modules['elastic'] = None\n"
        "import torch, transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained('model', trust_remote_code=True)\n"
        "print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5).tolist())"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    expected = model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5).tolist()
    assert result.stdout.strip() == str(expected), result.stderr
