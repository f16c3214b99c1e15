import numpy as np
import pytest
import torch
from transformers import AutoModel, BertModel

from elastic.errors import ConfigError, DataError
from elastic.tasks.pretraining.sentences import split_sentences
from elastic.training.setup.model import initial_model
from tests.support.recipes import Prepared, recipe_config, unmasked

CLS, SEP, MASK = 259, 260, 258


def numbered_documents(documents=6, sentences=8, length=5):
    """Each token is used once, so a sample shows where it was cut from."""
    tokens = np.arange(documents * sentences * length).reshape(documents, sentences, length)
    return [{"sentences": document.tolist()} for document in tokens]


def halves(sample):
    ids = unmasked(sample)
    middle = ids.index(SEP)
    assert (ids[0], ids[-1]) == (CLS, SEP)
    assert sample["token_type_ids"].tolist() == [0] * (middle + 1) + [1] * (len(ids) - middle - 1)
    return ids[1:middle], ids[middle + 1 : -1]


def test_the_loss_and_its_gradient_are_those_of_transformers(tmp_path):
    bert = Prepared(recipe_config(tmp_path, "bert", rows=numbered_documents(), data={"seq_len": 64}))
    model, batch = initial_model(bert.task).eval(), bert.batch(range(6))
    assert not batch["attention_mask"].all()
    ours, theirs = bert.mean_loss(model, batch), model(**batch).loss
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs))
    )


def test_b_continues_a_or_comes_from_another_document_about_half_the_time(tmp_path):
    roomy = {"data": {"seq_len": 96}, "model": {"config": {"max_position_embeddings": 96}}}
    config = recipe_config(
        tmp_path, "bert", rows=numbered_documents(), task={"short_seq_probability": 0}, **roomy
    )
    samples = Prepared(config).samples(epochs=200)
    for sample in samples:
        a, b = halves(sample)
        assert (np.diff(a) == 1).all() and (np.diff(b) == 1).all()
        assert b[0] // 40 != a[0] // 40 if sample["next_sentence_label"] else b[0] == a[-1] + 1
        assert a[0] % 5 == 0 and a[-1] % 5 == 4, "A is whole sentences"
    assert np.mean([sample["next_sentence_label"] for sample in samples]) == pytest.approx(0.5, abs=0.04)
    assert {len(halves(sample)[0]) for sample in samples} == set(range(5, 40, 5))


def test_a_tenth_of_the_samples_aim_for_a_shorter_length(tmp_path):
    bert = Prepared(recipe_config(tmp_path, "bert", rows=numbered_documents(2, 60, 1), data={"seq_len": 63}))
    true_pairs = [sample for sample in bert.samples(epochs=1000) if not sample["next_sentence_label"]]
    assert np.mean([len(sample["input_ids"]) < 63 for sample in true_pairs]) == pytest.approx(0.1, abs=0.03)


def test_the_longer_side_is_trimmed_from_both_ends(tmp_path):
    rows = [{"sentences": [[0, 1, 2], list(range(100, 200))]}] * 2
    bert = Prepared(recipe_config(tmp_path, "bert", rows=rows, task={"short_seq_probability": 0}))
    samples = [bert.sample(0, epoch) for epoch in range(300)]
    true_pairs = [halves(sample) for sample in samples if not sample["next_sentence_label"]]
    assert {len(sample["input_ids"]) for sample in samples} == {32}
    assert true_pairs and all(a == [0, 1, 2] and b[0] > 100 and b[-1] < 199 for a, b in true_pairs)


def test_masking_follows_the_published_rates_and_spares_special_tokens(tmp_path):
    bert = Prepared(recipe_config(tmp_path, "bert", data={"seq_len": 64}))
    fates = []
    for sample in bert.samples(epochs=12):
        chosen = sample["labels"] >= 0
        assert chosen.sum() == max(1, round(0.15 * len(chosen)))
        assert sample["labels"].max() < 256
        shown, true = sample["input_ids"][chosen], sample["labels"][chosen]
        fates += np.select([shown == MASK, shown == true], [0, 1], 2).tolist()
    assert np.bincount(fates) / len(fates) == pytest.approx([0.8, 0.1, 0.1], abs=0.012)


def test_max_predictions_per_seq_caps_the_masks(tmp_path):
    bert = Prepared(recipe_config(tmp_path, "bert", task={"max_predictions_per_seq": 3}))
    assert max((sample["labels"] >= 0).sum() for sample in bert.samples()) == 3


def test_masks_are_fresh_each_epoch_and_the_same_on_every_read(tmp_path):
    bert = Prepared(recipe_config(tmp_path, "bert"))
    first, again, next_epoch = (bert.sample(3, epoch)["labels"].tolist() for epoch in (0, 0, 1))
    assert first == again != next_epoch


def test_a_set_of_one_document_never_labels_the_true_continuation_random(tmp_path):
    bert = Prepared(recipe_config(tmp_path, "bert", rows=numbered_documents(1, 3), data={"seq_len": 64}))
    for sample in bert.samples(epochs=100):
        a, b = halves(sample)
        assert (b[0] != a[-1] + 1) == sample["next_sentence_label"]


def test_documents_with_no_sentence_pair_are_counted(tmp_path):
    rows = [{"text": "One. Two."}, {"text": "Only one."}, {"sentences": ["Alone"]}, {"sentences": ["A", "B"]}]
    assert Prepared(recipe_config(tmp_path, "bert", rows=rows)).unusable == {"no sentence pair": 2}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Only one."}, "no sentence pair"),
        ({"text": [1, 2, 3]}, r'rows.jsonl line 1.*"sentences" as a list'),
        ({"sentences": [[1, 2], [3, 999]]}, "line 1.*999"),
    ],
)
def test_data_that_gives_no_sample_is_refused(tmp_path, row, message):
    with pytest.raises(DataError, match=message):
        Prepared(recipe_config(tmp_path, "bert", rows=[row]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"config": {"model_type": "llama", "hidden_size": 16}}}, "needs a model of type bert"),
        ({"data": {"seq_len": 4}}, "at least 5"),
        ({"data": {"seq_len": 65}}, "64 positions"),
        ({"task": {"max_prediction_per_seq": 3}}, "max_predictions_per_seq"),
    ],
)
def test_a_config_that_bert_cannot_follow_is_refused(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        Prepared(recipe_config(tmp_path, "bert", **changes))


def test_the_encoder_exports_alone(tmp_path):
    bert = Prepared(recipe_config(tmp_path, "bert"))
    model = initial_model(bert.task)
    bert.task.export(model, tmp_path / "encoder", "encoder")
    encoder, report = AutoModel.from_pretrained(tmp_path / "encoder", output_loading_info=True)
    assert type(encoder) is BertModel and not any(report.values())
    torch.testing.assert_close(encoder.state_dict(), model.bert.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "sentences",
    [
        ["It rained.", " We left!", ' "Why?"', " Nobody knew."],
        ["Use a list, e.g. this one, or 3.5 of them.", " Then stop."],
        ["a heading", "\nand its text"],
        ["all in lower case.", " still two."],
        ["It was split into Words .", " so this ends too ."],
        ["下雨了。", "我们走了。"],
    ],
)
def test_sentences_are_split_at_their_ends(sentences):
    assert split_sentences("".join(sentences)) == sentences
