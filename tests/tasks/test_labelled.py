"""A tagger, written with only what docs/tasks.md describes."""

import csv

import numpy as np
import pytest
from torch.nn import functional
from transformers import AutoModelForTokenClassification

import elastic
from elastic.operations.rescore import score_initial_weights
from tests.support.recipes import Prepared, recipe_config

ROWS = [{"words": ["Ada", "ran", str(n)], "tags": [1, 0, n % 2]} for n in range(40)]


class TaggedWords(elastic.RowEncoder):
    fields = (("words", "tags"),)

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def encode_row(self, row):
        pieces = self.tokenizer(elastic.list_in(row, "words"), add_special_tokens=False)["input_ids"]
        tags = np.repeat(elastic.list_in(row, "tags"), [*map(len, pieces)])
        return elastic.Document(np.concatenate(pieces), fields={"labels": tags})


class Tagger(elastic.Task):
    def encoder(self):
        return TaggedWords(self.tokenizer)

    def samples(self, store, *, training):
        return elastic.Rows(store)

    def collate(self, samples):
        return elastic.pad_batch(samples, self.tokenizer.pad_token_id)

    def build_model(self):
        with elastic.empty_parameters():
            return AutoModelForTokenClassification.from_config(self.model_config)

    def counts(self, batch):
        return {"tags": int((batch["labels"] != -100).sum())}

    def losses(self, model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.float()
        return {"tags": functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="sum")}

    def eval_step(self, model, batch):
        losses, output = self.losses_and_output(model, batch)
        return losses, {"accuracy": (output.logits.argmax(-1) == batch["labels"])[batch["labels"] != -100]}


class ByItsParts(Tagger):
    def losses(self, model, batch):
        return {"tags": model.base_model(batch["input_ids"]).last_hidden_state.sum()}


def prepared(folder, task="Tagger", **changes):
    return Prepared(
        recipe_config(folder, "classify", rows=ROWS, task={"type": f"{__name__}:{task}"}, **changes)
    )


def test_lists_in_csv_give_the_samples_and_the_score_of_json(tmp_path):
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS), ["['Blank']", ""]])
    table = prepared(tmp_path, name="table", data={"train": [str(tmp_path / "rows.csv")]})
    scores = [score_initial_weights(one.job) for one in (prepared(tmp_path), table)]
    assert scores[0] == scores[1] and scores[0].metrics.keys() == {"accuracy"}
    assert table.sample(0)["labels"][:6].tolist() == [1, 1, 1, 0, 0, 0]
    assert table.unusable == {'no list in "tags"': 1}


def test_a_loss_that_never_calls_the_whole_model_is_told_how_to_give_metrics(tmp_path):
    with pytest.raises(elastic.ConfigError, match="never calls the model"):
        score_initial_weights(prepared(tmp_path, "ByItsParts").job)
