import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForMaskedLM, PreTrainedTokenizerFast

from elastic.errors import ConfigError, NewerFormatError
from elastic.tasks.pretraining.masking import Masker
from elastic.training.setup.model import initial_model
from tests.support.recipes import Prepared, recipe_config, unmasked


@pytest.fixture
def exported(tmp_path):
    condenser = Prepared(recipe_config(tmp_path, "condenser"))
    model, folder = initial_model(condenser.task), tmp_path / "export"
    condenser.task.export(model, folder)
    condenser.tokenizer.save_pretrained(folder)
    return model, folder


def starting_from(folder, recipe="cocondenser", **task):
    config = recipe_config(folder.parent, recipe, model={"name": str(folder)}, task=task, seed=1)
    return initial_model(Prepared(config).task)


def test_wordpiece_words_are_masked_whole_within_the_budget_at_80_10_10():
    specials = {f"{role}_token": f"[{role}]" for role in ("unk", "cls", "sep", "mask")}
    names = [*specials.values(), *(f"w{n}" for n in range(100)), "##a"]
    backend = Tokenizer(models.WordPiece({name: n for n, name in enumerate(names)}, unk_token="[unk]"))
    masker = Masker(PreTrainedTokenizerFast(tokenizer_object=backend, **specials), 0.15, 512)
    words = [[4 + n] + [104] * (n % 3) for n in range(60)]
    tokens, word_of = np.concatenate(words), np.repeat(np.arange(60), [len(word) for word in words])
    fates = []
    for seed in range(500):
        sample = masker.mask_words(tokens, np.random.default_rng(seed))
        chosen = sample["labels"][1:-1] >= 0
        assert unmasked(sample) == [1, *tokens, 2]
        assert chosen.sum() == 18
        assert (chosen == np.isin(word_of, word_of[chosen])).all()
        shown = sample["input_ids"][1:-1][chosen]
        fates += np.select([shown == 3, shown == tokens[chosen]], [0, 1], 2).tolist()
    assert np.bincount(fates) / len(fates) == pytest.approx([0.8, 0.1, 0.1], abs=0.012)


def test_byte_level_words_begin_at_a_space(tmp_path):
    condenser = Prepared(recipe_config(tmp_path, "condenser", rows=[{"text": " ab cd ef gh ij kl mn"}]))
    masked = {bytes(s["labels"][s["labels"] >= 0].tolist()) for s in condenser.samples(epochs=80)}
    assert masked == {b" ab", b" cd", b" ef", b" gh", b" ij", b" kl", b" mn"}


def test_token_ids_are_cropped_once_at_random_and_a_text_with_no_spaces_is_still_masked(tmp_path):
    condenser = Prepared(recipe_config(tmp_path, "condenser", rows=[{"text": list(range(65, 105))}]))
    starts = set()
    for sample in condenser.samples(epochs=120):
        text = unmasked(sample)[1:-1]
        assert text == list(range(text[0], text[0] + 30))
        assert (sample["labels"] >= 0).sum() == 4
        starts.add(text[0])
    assert starts == set(range(65, 76))


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_the_late_loss_is_transformers_own_and_padding_changes_no_loss(tmp_path, model_type):
    model = {"config": {"model_type": model_type, "max_position_embeddings": 300, "initializer_range": 0.5}}
    rows = [{"text": "a short one"}, {"text": "a text that is a good deal longer"}]
    condenser = Prepared(recipe_config(tmp_path, "condenser", rows=rows, model=model))
    model, batch = initial_model(condenser.task).eval(), condenser.batch([0, 1])
    together = condenser.task.losses(model, batch)
    apart = [condenser.task.losses(model, condenser.batch([index])) for index in (0, 1)]
    torch.testing.assert_close(together, {term: apart[0][term] + apart[1][term] for term in together})
    torch.testing.assert_close(
        together["late_lm"] / condenser.task.counts(batch)["late_lm"], model(**batch).loss
    )


@pytest.mark.parametrize("skip_from", [0, 1])
def test_the_head_reads_the_final_cls_and_the_other_positions_from_skip_from(tmp_path, skip_from):
    condenser = Prepared(
        recipe_config(tmp_path, "condenser", task={"skip_from": skip_from, "late_mlm": False})
    )
    model, batch, seen = initial_model(condenser.task).eval(), condenser.batch([0, 1]), {}
    early = [model.bert.embeddings, model.bert.encoder.layer[0]][skip_from]
    early.register_forward_hook(lambda _, __, output: seen.update(early=output))
    model.bert.encoder.layer[1].register_forward_hook(lambda _, __, output: seen.update(late=output))
    model.condenser_head.layers[0].register_forward_pre_hook(lambda _, inputs: seen.update(head=inputs[0]))
    assert list(condenser.task.losses(model, batch)) == ["head_lm"]
    assert torch.equal(seen["head"][:, 0], seen["late"][:, 0])
    assert torch.equal(seen["head"][:, 1:], seen["early"][:, 1:])


def test_the_export_is_a_plain_masked_lm_and_cocondenser_starts_from_it(exported):
    model, folder = exported
    _, report = AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(starting_from(folder).state_dict(), model.state_dict(), atol=0, rtol=0)


def test_only_condenser_makes_a_new_head_without_being_asked(exported):
    model, folder = exported
    for file in folder.glob("condenser_head.*"):
        file.unlink()
    with pytest.raises(ConfigError, match=r"no condenser_head.safetensors.*task.new_head"):
        starting_from(folder)
    for fresh in (starting_from(folder, "condenser"), starting_from(folder, new_head=True)):
        torch.testing.assert_close(fresh.bert.state_dict(), model.bert.state_dict(), atol=0, rtol=0)
        assert fresh.condenser_head.layers[0].output.dense.weight.std().item() == pytest.approx(0.02, rel=0.2)


def test_a_head_that_does_not_fit_is_refused_by_name(exported):
    _, folder = exported
    with pytest.raises(ConfigError, match=r"task.skip_from is 2, but the head .* was trained with 1"):
        starting_from(folder, skip_from=2)

    path = folder / "condenser_head.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    save_file(weights | {"extra": torch.zeros(1)}, path)
    with pytest.raises(ConfigError, match="unexpected extra"):
        starting_from(folder)
    del weights["layers.0.output.dense.bias"]
    save_file(weights, path)
    with pytest.raises(ConfigError, match=r"lacks layers.0.output.dense.bias"):
        starting_from(folder)
    path.write_bytes(b"torn")
    with pytest.raises(ConfigError, match="cannot read the Condenser head"):
        starting_from(folder)
    (folder / "condenser_head.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(NewerFormatError):
        starting_from(folder)
    path.unlink()
    with pytest.raises(ConfigError, match=r"condenser_head.safetensors is missing"):
        starting_from(folder, "condenser")


def test_skipping_from_past_the_last_layer_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"task.skip_from is 6, but the model has 2 layers"):
        Prepared(recipe_config(tmp_path, "condenser", task={"skip_from": 6}))
