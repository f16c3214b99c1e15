import pytest
from transformers import AutoModel, AutoModelForSeq2SeqLM

from elastic.testing import TaskConformance
from tests.support.recipes import BERT, T5, recipe_config, save_base_model
from tests.support.runs import tiny_config

STEPS = {"steps": 8}
OFFLOAD = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}


def _pretrained(folder, **model):
    return {"name": save_base_model(folder / "base"), **model}


CONFIGS = {
    **{
        recipe: lambda folder, recipe=recipe: recipe_config(folder, recipe, train=STEPS)
        for recipe in ("retnet", "mlm", "bert", "t5", "condenser", "cocondenser", "example")
    },
    "sft_packed_frozen_offloaded": lambda folder: recipe_config(
        folder,
        "sft",
        train=STEPS,
        task={"packing": True},
        model=_pretrained(folder, freeze=["model.embed_tokens", "*.mlp"]),
        deepspeed=OFFLOAD,
    ),
    "classify_lora": lambda folder: recipe_config(
        folder,
        "classify",
        train=STEPS,
        model={
            "name": save_base_model(folder / "base", 0, AutoModel, BERT),
            "lora": {"r": 3, "dropout": 0.1},
        },
    ),
    "dpo": lambda folder: recipe_config(folder, "dpo", train=STEPS, task={"dropout": True}),
    "sft_lora": lambda folder: recipe_config(
        folder, "sft", train=STEPS, model=_pretrained(folder, lora={"r": 3, "dropout": 0.1})
    ),
}
FURTHER_CONFIGS = {
    "causal_lm": lambda folder: tiny_config(folder, train=STEPS),
    # In 8 steps a random encoder learns only how common each class is, which 6 held-out rows need not share.
    "classify": lambda folder: recipe_config(
        folder, "classify", train={"steps": 20}, optimizer={"lr": 0.01}, eval={"max_samples": None}
    ),
    "seq2seq": lambda folder: recipe_config(
        folder, "seq2seq", train=STEPS, task={"generate": True, "max_target_len": 6}
    ),
    "seq2seq_lora": lambda folder: recipe_config(
        folder,
        "seq2seq",
        train=STEPS,
        model={"name": save_base_model(folder / "base", 0, AutoModelForSeq2SeqLM, T5), "lora": {"r": 3}},
    ),
    "dpo_lora": lambda folder: recipe_config(
        folder,
        "dpo",
        train=STEPS,
        task={"sft_weight": 0.1},
        model=_pretrained(folder, lora={"r": 3, "dropout": 0.1}),
    ),
    "cocondenser_lora": lambda folder: recipe_config(
        folder, "cocondenser", train=STEPS, model={"lora": {"r": 3}}
    ),
    "similarity": lambda folder: recipe_config(folder, "similarity", train=STEPS),
    "t5_adafactor": lambda folder: recipe_config(
        folder, "t5", stage=0, train=STEPS, optimizer={"type": "adafactor", "eps": 1e-8, "weight_decay": 0}
    ),
    "mlm_whole_words_unpacked": lambda folder: recipe_config(
        folder, "mlm", train=STEPS, task={"whole_words": True, "packing": False}
    ),
    "lora_with_added_tokens": lambda folder: recipe_config(
        folder, "sft", train=STEPS, model=_pretrained(folder, lora={"r": 3}, add_tokens=["the", "is"])
    ),
    "retnet_classic": lambda folder: recipe_config(
        folder, "retnet", train=STEPS, model={"config": {"architecture": "classic"}}
    ),
    "cocondenser_recomputed": lambda folder: recipe_config(
        folder, "cocondenser", train=STEPS | {"activation_checkpointing": True}
    ),
    "causal_lm_lora_random_base": lambda folder: tiny_config(folder, train=STEPS, model={"lora": {"r": 2}}),
    "lora_recomputed_with_saved_head": lambda folder: recipe_config(
        folder,
        "sft",
        train=STEPS | {"activation_checkpointing": True},
        model=_pretrained(folder, lora={"r": 3, "dropout": 0.1, "modules_to_save": ["lm_head"]}),
    ),
}


LONG = ("retnet", "bert", "condenser", "sft_packed_frozen_offloaded")
"""Each shares most of its code with one that `make test` runs."""


class TestEveryTask(TaskConformance):
    @pytest.fixture(
        scope="class",
        params=[pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in CONFIGS],
    )
    @classmethod
    def config(cls, request, tmp_path_factory):
        return CONFIGS[request.param](tmp_path_factory.mktemp(request.param))


@pytest.mark.long
class TestEveryTaskWithExactModeInBf16(TaskConformance):
    exact_precision = "bf16"

    @pytest.fixture(scope="class", params=CONFIGS | FURTHER_CONFIGS)
    @classmethod
    def config(cls, request, tmp_path_factory):
        return (CONFIGS | FURTHER_CONFIGS)[request.param](tmp_path_factory.mktemp(request.param))
