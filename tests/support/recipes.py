"""A tiny config of each recipe, and ways to look at a task with no workers."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from elastic.config.load import load_config
from elastic.data.plan import SampleRef
from elastic.data.tokenizers import byte_tokenizer
from elastic.training.setup.job import prepare
from elastic.training.step.feed import Feed
from tests.support.runs import merged, paragraphs, tiny_config

BERT = {
    "model_type": "bert",
    "hidden_size": 18,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 26,
    "max_position_embeddings": 64,
}
DISTILBERT = {"model_type": "distilbert", "dim": 18, "hidden_dim": 26, "n_layers": 1, "n_heads": 2}
T5 = {
    "model_type": "t5",
    "d_model": 18,
    "d_kv": 6,
    "d_ff": 26,
    "num_layers": 1,
    "num_heads": 2,
    "feed_forward_proj": "gated-gelu",
}
RETNET = {
    "model_type": "retnet",
    "hidden_size": 20,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "chunk_size": 12,
    "dropout": 0.1,
}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 26,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "attention_dropout": 0.1,
    "initializer_range": 0.2,
}
_HEAD = {"n_head_layers": 1, "skip_from": 1, "late_mlm": True}
_RECIPES = {
    "retnet": (RETNET, {}),
    "bert": (BERT, {"task": {"type": "bert"}}),
    "mlm": (DISTILBERT, {"task": {"type": "mlm"}}),
    "t5": (T5, {"task": {"type": "t5"}, "optimizer": {"type": "rms_adamw", "lr": 0.02, "eps": 1e-6}}),
    "condenser": (BERT, {"task": {"type": "condenser", **_HEAD}}),
    "cocondenser": (BERT, {"task": {"type": "cocondenser", **_HEAD}}),
    "sft": (LLAMA, {"task": {"type": "sft"}, "data": {"seq_len": 64}}),
    "dpo": (LLAMA, {"task": {"type": "dpo"}, "data": {"seq_len": 64}}),
    "classify": (BERT | {"initializer_range": 0.2}, {"task": {"type": "classify"}}),
    "seq2seq": (T5, {"task": {"type": "seq2seq"}}),
    "similarity": (BERT, {"task": {"type": "examples.similarity:Similarity"}}),
    "example": ({"vocab_size": 361}, {"task": {"type": "examples.cloze:Cloze"}, "optimizer": {"lr": 0.01}}),
}


def recipe_config(folder, recipe, *, rows=None, **changes):
    """`tiny_config` for a recipe. `rows` take the place of both the training and the eval text."""
    model, own = _RECIPES[recipe]
    config = tiny_config(folder, **{key: changes.pop(key) for key in ("name", "stage") if key in changes})
    config["model"] = {} if "name" in changes.get("model", {}) else {"config": model, "tokenizer": "bytes"}
    config["data"]["eval_fraction"] = 0.2
    if rows is not None:
        config["data"]["train"] = config["data"]["eval"] = [write_rows(folder, rows)]
    elif recipe in _ROWS:
        config["data"]["train"] = [write_rows(folder, _ROWS[recipe]())]
    return merged(merged(config, own), changes)


def write_rows(folder, rows):
    path = Path(folder, "rows.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def save_base_model(folder, seed=0, auto_class=AutoModelForCausalLM, family=LLAMA, **changes):
    """A tiny model and its tokenizer, to stand for a pretrained one."""
    tokenizer = byte_tokenizer()
    torch.manual_seed(seed)
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "vocab_size": len(tokenizer)}
    model = auto_class.from_config(AutoConfig.for_model(**family | ids | changes))
    if model.can_generate():
        model.generation_config.repetition_penalty = 1.25
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Prepared:
    """A config's task and its training samples."""

    def __init__(self, config):
        self.job = prepare(load_config(config))
        self.task = self.job.task()
        self.tokenizer = self.task.tokenizer
        self.feed = Feed(self.job.data, self.task)
        self.view = self.feed.views[0]
        self.unusable = self.job.data.train[0].unusable

    def sample(self, index, epoch=0):
        return self.feed.sample(SampleRef(0, epoch, index))

    def samples(self, epochs=1):
        return [self.sample(index, epoch) for epoch in range(epochs) for index in range(len(self.view))]

    def batch(self, indices):
        return self.task.collate([self.sample(index) for index in indices])

    def mean_loss(self, model, batch):
        counts = self.task.counts(batch)
        return sum(total / counts[term] for term, total in self.task.losses(model, batch).items())


def unmasked(sample):
    """A masked sample's tokens as they were."""
    pairs = zip(sample["input_ids"].tolist(), sample["labels"].tolist(), strict=True)
    return [token if label < 0 else label for token, label in pairs]


def _answer_rows():
    """Both forms of row, with answers of very unequal length."""
    for number, text in enumerate(paragraphs(120)):
        question, answer = text[:8], text[8 : 10 + number % 29]
        if number % 2:
            yield {"prompt": question, "completion": answer}
        else:
            yield {
                "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            }


def _preference_rows():
    """Lower case is preferred."""
    for number, text in enumerate(paragraphs(60)):
        answer = text[8 : 14 + number % 17]
        yield {"prompt": text[:8], "chosen": answer.lower(), "rejected": answer[: 5 + number % 7].upper()}


def _labelled_rows():
    for number, text in enumerate(paragraphs(120)):
        case = ("lower", "upper", "lower")[number % 3]
        yield {"text": getattr(text[: 12 + number % 17], case)(), "label": case}


def _target_rows():
    for number, text in enumerate(paragraphs(80)):
        yield {"source": text[: 12 + number % 17], "target": text[: 3 + number % 5]}


def _scored_rows():
    for number, text in enumerate(paragraphs(80)):
        yield {
            "query": text[:9],
            "passage": text[:14].upper() if number % 2 else text[:11],
            "score": 1 - number % 2,
        }


_ROWS = {
    "sft": _answer_rows,
    "dpo": _preference_rows,
    "classify": _labelled_rows,
    "seq2seq": _target_rows,
    "similarity": _scored_rows,
}
