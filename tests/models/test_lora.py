import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from elastic.checkpoint.catalog import Catalog
from elastic.errors import ConfigError, RestoreMismatchError
from elastic.models.lora import drawn_with_adapters
from elastic.operations.export import export
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from elastic.training.setup.model import initial_model, load_model
from tests.support.recipes import Prepared, recipe_config, save_base_model
from tests.support.runs import run_of, tiny_config

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{{ 'a>' if add_generation_prompt }}"
IDS = torch.tensor([list(b"some text")])


def lora_config(folder, base=None, **lora):
    model = {"name": base or save_base_model(folder / "base"), "lora": {"r": 2, **lora}}
    return recipe_config(folder, "sft", model=model, task={"chat_template": TEMPLATE}, train={"steps": 4})


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    config = lora_config(tmp_path_factory.mktemp("lora"))
    train_locally(config, faults=[Fault("pause", 3)])
    return config


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "embed_tokens", "lm_head"]])
def test_adapters_start_as_no_change_and_are_all_that_trains(tmp_path, targets):
    config = lora_config(tmp_path, target_modules=targets)
    model = initial_model(Prepared(config).task).eval()
    base = AutoModelForCausalLM.from_pretrained(config["model"]["name"])
    assert torch.equal(model(IDS).logits, base(IDS).logits)
    assert all(p.requires_grad == ("lora_" in name) for name, p in model.named_parameters())
    model(IDS, labels=IDS).loss.backward()
    moving = [name for name, p in model.named_parameters() if p.requires_grad and p.grad.any()]
    assert len(moving) == sum(p.requires_grad for p in model.parameters()) // 2 > 0


def test_a_random_base_is_the_same_with_adapters_as_without(tmp_path):
    plain, adapted = (
        initial_model(Prepared(tiny_config(tmp_path, model=model)).task).eval()
        for model in ({}, {"lora": {"modules_to_save": ["ln_f", "wpe"]}})
    )
    assert torch.equal(adapted(IDS).logits, plain(IDS).logits)


def test_a_task_may_draw_adapters_without_saying_how_the_base_is_drawn(tmp_path):
    task = Prepared(tiny_config(tmp_path, model={"lora": {}})).task
    model, expected = task.build_model(), initial_model(task).state_dict()
    names = {name for name, _ in model.named_parameters()}
    drawn = dict(drawn_with_adapters(model, task.build_base(), names, task.config.seed))
    assert drawn.keys() == names and all(torch.equal(drawn[name], expected[name]) for name in names)


@pytest.mark.filterwarnings("ignore:Model .* `tie_word_embeddings=True`")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "lora",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "norm"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
    ids=str,
)
def test_both_exports_keep_what_the_embeddings_and_head_learned(tmp_path, lora, tied):
    task = Prepared(
        lora_config(tmp_path, save_base_model(tmp_path / "base", tie_word_embeddings=tied), **lora)
    ).task
    model = initial_model(task).eval()
    with torch.no_grad():
        for parameter in (one for one in model.parameters() if one.requires_grad):
            parameter += 0.05 * torch.randn_like(parameter)
    expected = model(IDS).logits
    for variant in ("adapter", "merged"):
        task.export(model, tmp_path / variant, variant)
        torch.testing.assert_close(
            task.load_export(tmp_path / variant)(IDS).logits, expected, atol=1e-4, rtol=1e-4
        )


def test_a_checkpoint_holds_the_adapters_and_only_fingerprints_of_the_base(paused):
    checkpoint = Catalog(run_of(paused)).latest()
    model = initial_model(Prepared(paused).task)
    assert set(checkpoint.manifest.base) == {
        name for name, p in model.named_parameters() if not p.requires_grad
    }
    stored = sum(path.stat().st_size for path in checkpoint.folder.local_path.glob("*.safetensors"))
    assert 0 < stored < sum(4 * p.numel() for p in model.parameters() if not p.requires_grad) / 2


@pytest.mark.parametrize(
    ("variant", "loader"), [(None, AutoPeftModelForCausalLM), ("merged", AutoModelForCausalLM)]
)
def test_an_export_loads_with_the_plain_libraries_and_has_all_that_chat_needs(
    paused, tmp_path, variant, loader
):
    checkpoint = export(run_of(paused), tmp_path, "latest", variant)
    trained = load_model(Prepared(paused).task, checkpoint)(IDS).logits
    untrained = AutoModelForCausalLM.from_pretrained(paused["model"]["name"])(IDS).logits
    torch.testing.assert_close(loader.from_pretrained(tmp_path)(IDS).logits, trained)
    assert (trained - untrained).abs().max() > 1e-2
    assert (tmp_path / "model.safetensors").exists() == (variant == "merged")
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == TEMPLATE
    assert GenerationConfig.from_pretrained(tmp_path).repetition_penalty == 1.25


def test_a_changed_base_is_refused_on_resume_and_on_export(paused, tmp_path):
    base = paused["model"]["name"]
    shutil.copytree(base, tmp_path / "original")
    save_base_model(base, seed=1)
    try:
        with pytest.raises(RestoreMismatchError, match=r"base model .* has changed"):
            train_locally(paused)
        with pytest.raises(RestoreMismatchError, match=r"base model .* has changed"):
            export(run_of(paused), tmp_path / "export", "latest", "merged")
    finally:
        shutil.copytree(tmp_path / "original", base, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"target_modules": ["q_proj", "vproj"]}, "no module vproj; it has .*v_proj"),
        ({"modules_to_save": ["head"]}, "modules_to_save: the model has no module head"),
        ({"target_modules": "q_proj"}, "model.lora: "),
        ({"target_modules": ["norm"]}, "model.lora: .*not supported"),
    ],
)
def test_modules_that_cannot_be_adapted_are_refused(tmp_path, lora, message):
    with pytest.raises(ConfigError, match=message):
        Prepared(lora_config(tmp_path, **lora))
