"""LoRA on any task."""

from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from elastic.operations.export import export
from elastic.tasks.finetuning.classify import Classify
from elastic.training.local import train_locally
from elastic.training.setup.model import initial_model
from tests.support.recipes import BERT, T5, Prepared, recipe_config, save_base_model
from tests.support.runs import run_of

BASES = {
    "classify": (AutoModel, BERT),
    "mlm": (AutoModel, BERT),
    "bert": (AutoModelForMaskedLM, BERT),
    "condenser": (AutoModelForMaskedLM, BERT),
    "seq2seq": (AutoModelForSeq2SeqLM, T5 | {"decoder_start_token_id": 0}),
    "t5": (AutoModelForSeq2SeqLM, T5 | {"decoder_start_token_id": 0}),
    "example": None,
}


@pytest.mark.parametrize("recipe", BASES)
def test_adapters_start_as_no_change_and_a_new_head_trains_in_full(tmp_path, recipe):
    base = {"name": save_base_model(tmp_path / "base", 0, *BASES[recipe])} if BASES[recipe] else {}
    plain, adapted = (
        Prepared(recipe_config(tmp_path, recipe, model=base | lora)) for lora in ({}, {"lora": {"r": 2}})
    )
    whole, model, batch = (
        initial_model(plain.task).eval(),
        initial_model(adapted.task).eval(),
        plain.batch([0, 1]),
    )
    loss = adapted.mean_loss(model, batch)
    assert loss.item() == pytest.approx(plain.mean_loss(whole, batch).item(), rel=1e-6)

    loss.backward()
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    assert any(one.grad.any() for name, one in trained.items() if "lora_B" in name and one.grad is not None)
    in_full = [name for name in trained if ".lora_" not in name]
    assert bool(in_full) == (recipe in ("classify", "mlm", "bert", "condenser"))
    assert not [name for name in in_full if "embeddings" in name or "encoder.layer" in name]


def test_a_classifiers_adapter_loads_in_peft_and_starts_another_run(tmp_path):
    source = {"name": save_base_model(tmp_path / "base", 0, AutoModelForMaskedLM, BERT), "lora": {"r": 2}}
    config = recipe_config(tmp_path, "classify", model=source, train={"steps": 4})
    train_locally(config)
    for variant in ("adapter", "merged"):
        export(run_of(config), tmp_path / variant, variant=variant)
    prepared = Prepared(config)
    batch, merged = prepared.batch(range(4)), prepared.task.load_export(tmp_path / "merged")
    resumed = {"name": None, "lora": {"adapter": str(tmp_path / "adapter")}}
    again = Prepared(recipe_config(tmp_path, "classify", name="again", model=resumed))
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter")
    for model in (loaded, initial_model(again.task)):
        torch.testing.assert_close(prepared.mean_loss(model.eval(), batch), prepared.mean_loss(merged, batch))


class _Wrapper(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.body, self.head = AutoModel.from_pretrained(name), torch.nn.Linear(BERT["hidden_size"], 2)

    def forward(self, **inputs):
        return SimpleNamespace(logits=self.head(self.body(**inputs).last_hidden_state[:, 0]))


class Wrapped(Classify):
    peft_task_type = None

    def build_model(self):
        return _Wrapper(self.config.model.name)


def test_a_base_that_a_task_loads_itself_stays_frozen(tmp_path):
    source = {"name": save_base_model(tmp_path / "base", 0, AutoModel, BERT), "lora": {"r": 2}}
    prepared = Prepared(
        recipe_config(tmp_path, "classify", task={"type": f"{__name__}:Wrapped"}, model=source)
    )
    model = initial_model(prepared.task)
    prepared.mean_loss(model, prepared.batch([0, 1])).backward()
    moved = [name for name, one in model.named_parameters() if one.grad is not None]
    assert [name.split(".")[2] for name in moved if ".lora_" not in name] == ["head", "head"]
    assert any(".lora_" in name for name in moved)
