import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from elastic.operations.check.stand_ins import give_stand_ins, skipping_zeros
from tests.support.capped import run_capped
from tests.support.cli import elastic, write_config
from tests.support.models import empty_model
from tests.support.runs import tiny_config

SIZES = {"small": "model.config.n_embd=22", "large": "model.config.n_embd=2048"}


def check(folder, task, *arguments):
    config = tiny_config(folder, task={"type": f"tests.support.mistaken_tasks:{task}"})
    return elastic("check", write_config(folder, config), *arguments)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("OtherTerms", "it counts ['words'] but gives losses for ['tokens']"),
        ("BareLoss", "losses must return a dict"),
        ("LossForEachRow", "losses gives a tensor of shape [2] for tokens"),
        ("ShareForACount", "counts gives 0.5 for tokens"),
        ("MissingField", "mistaken_tasks.py line"),
        ("WrongWidth", "shapes cannot be multiplied"),
    ],
)
def test_a_mistake_in_a_task_fails_the_check_at_any_size(tmp_path, task, message, size):
    result = check(tmp_path, task, SIZES[size])
    assert (result.code, result.out) == (2, "")
    assert message in result.err


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_an_error_inside_a_library_names_the_users_line(tmp_path, monkeypatch, folder):
    library = {}
    exec(compile("def fail(*_): raise KeyError", f"/usr/lib/{folder}/library.py", "exec"), library)
    monkeypatch.setattr("tests.support.mistaken_tasks.Detached.losses", lambda *_: library["fail"]())
    assert "test_trial.py line" in check(tmp_path, "Detached").err


@pytest.mark.parametrize(
    ("task", "message"), [("Detached", "no parameter that trains"), ("ChangedInPlace", "inplace operation")]
)
def test_the_step_goes_backward_too(tmp_path, task, message):
    result = check(tmp_path, task)
    assert result.code == 2
    assert message in result.err


def test_what_may_not_happen_in_training_is_a_warning(tmp_path):
    assert "gave a loss of nan" in check(tmp_path, "NotFinite", "--json").json()["warnings"][0]
    on_gpus = check(tmp_path, "WrongWidth", "--json", "cluster.device=gpu").json()
    assert "It ran on this machine's CPU" in on_gpus["warnings"][0]


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "qwen3_moe"])
def test_skipping_zeros_gives_what_multiplying_by_them_does(family):
    model = empty_model(family, hidden_size=128, vocab_size=100).eval()
    give_stand_ins(model, torch.float32, zeros=True)
    if family != "gpt2":
        assert any(not any(parameter.stride()) for parameter in model.parameters())
    tokens = torch.arange(8)[None]
    with skipping_zeros():
        skipped = model(tokens).logits
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
    assert skipped.any()
    torch.testing.assert_close(skipped, model(tokens).logits)


def test_checking_a_pretrained_mixture_of_experts_takes_under_a_quarter_of_its_bytes(tmp_path):
    def saved(name, width):
        shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_local_experts": 8}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
        config = AutoConfig.for_model("mixtral", vocab_size=512, output_router_logits=True, **shape, **heads)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        model.to_empty(device="cpu").save_pretrained(tmp_path / name)
        run = tiny_config(tmp_path, name) | {"model": {"name": str(tmp_path / name), "tokenizer": "bytes"}}
        return ["check", write_config(tmp_path, run), "--json"]

    # The first imports what the second needs.
    _, (result, grown) = run_capped([saved("narrow", 16), saved("wide", 512)], megabytes=2000, seconds=90)
    assert not [warning for warning in result.json()["warnings"] if "trial" in warning]
    assert grown < 4 * result.json()["parameters"] / 4
