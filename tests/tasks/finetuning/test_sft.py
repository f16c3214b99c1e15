import shutil
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, GenerationConfig

from elastic.errors import ConfigError, DataError
from elastic.operations.export import export
from elastic.runs.run import Run
from elastic.tasks.finetuning.conversations import ConversationEncoder
from elastic.tasks.finetuning.sft import PACKABLE, Sft, pack_rows
from elastic.training.local import train_locally
from elastic.training.setup.model import initial_model
from tests.support.chats import assistant, template, user
from tests.support.recipes import Prepared, recipe_config, save_base_model

CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Yes?"},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "Où?"},
    {"role": "assistant", "content": "Là"},
]
ASK = "{% if add_generation_prompt %}<cls>assistant: {% endif %}"
TURNS = "{% for m in messages %}<cls>{{ m.role }}: BODY{{ '\\n' }}{% endfor %}" + ASK
TEMPLATES = {
    "plain": TURNS.replace("BODY", "{{ m.content }}</s>"),
    "marked": TURNS.replace(
        "BODY",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
        "{% else %}{{ m.content }}</s>{% endif %}",
    ),
    "system moves to the last turn": (
        "{% for m in messages[1:] %}<cls>{{ m.role }}: {% if loop.revindex <= 2 and m.role == 'user' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}</s>{{ '\\n' }}{% endfor %}" + ASK
    ),
}


def sft(tmp_path, rows, seq_len=256, **changes):
    return Prepared(recipe_config(tmp_path, "sft", rows=rows, data={"seq_len": seq_len}, **changes))


def learned(prepared, index=0):
    return prepared.task.describe(prepared.sample(index))["labels"]


def test_only_the_completion_and_its_end_are_labels(tmp_path):
    rows = [{"prompt": "2 + </s> 2 = ", "completion": "four"}, {"prompt": "6 * 7 = ", "completion": 42}]
    prepared = sft(tmp_path, rows)
    assert prepared.sample(0)["input_ids"].tolist() == [*b"2 + </s> 2 = four", 257]
    assert [learned(prepared, index) for index in (0, 1)] == ["four</s>", "42</s>"]


@pytest.mark.parametrize("template", [None, *TEMPLATES])
def test_a_chat_is_the_templates_own_tokens_with_every_answer_as_labels(tmp_path, template):
    prepared = sft(tmp_path, [{"messages": CHAT}], task={"chat_template": TEMPLATES.get(template)})
    assert (
        prepared.sample(0)["input_ids"].tolist() == prepared.tokenizer.apply_chat_template(CHAT)["input_ids"]
    )
    assert learned(prepared) == "Yes</s>Là</s>"


def test_a_template_that_opens_only_the_last_answer_with_thinking_is_followed(tmp_path):
    body = "{% if loop.last and m.role == 'assistant' %}[think]{% endif %}{{ m.content }}</s>"
    prepared = sft(tmp_path, [{"messages": CHAT}], task={"chat_template": TURNS.replace("BODY", body)})
    assert learned(prepared) == "Yes</s>[think]Là</s>"


@pytest.mark.parametrize("template", ["plain", "marked"])
def test_answers_inside_a_prompt_are_not_labels(tmp_path, template):
    rows = [{"prompt": CHAT[:4], "completion": CHAT[4:]}]
    assert learned(sft(tmp_path, rows, task={"chat_template": TEMPLATES[template]})) == "Là</s>"


def test_tools_and_calls_reach_the_template_from_parquet(tmp_path):
    body = "{{ m.tool_calls[0].name if 'tool_calls' in m else m.content }}</s>"
    template = "{{ tools[0].name if tools }}" + TURNS.replace("BODY", body)
    messages = [{"role": "user", "content": "Time?"}, {"role": "assistant", "tool_calls": [{"name": "now"}]}]
    rows = [{"messages": messages, "tools": [{"name": "clock"}]}, {"messages": CHAT, "tools": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "chats.parquet")
    files = [str(tmp_path / "chats.parquet")]
    data = {"train": files, "eval": files, "seq_len": 256}
    prepared = Prepared(recipe_config(tmp_path, "sft", data=data, task={"chat_template": template}))
    assert prepared.task.describe(prepared.sample(0))["input_ids"].startswith("clock")
    assert [learned(prepared, index) for index in (0, 1)] == ["now</s>", "Yes</s>Là</s>"]


def test_end_of_text_is_learned_when_it_is_also_the_padding(tmp_path):
    folder = save_base_model(tmp_path / "base")
    AutoTokenizer.from_pretrained(folder, pad_token="</s>").save_pretrained(folder)
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "bcde"}]
    prepared = sft(tmp_path, rows, model={"name": folder})
    batch, model = prepared.batch([0, 1]), initial_model(prepared.task).eval()
    assert batch["input_ids"][0].tolist() == [97, 98, 257, 257, 257, 257]
    assert batch["labels"][0].tolist() == [-100, 98, 257, -100, -100, -100]
    reference = model(**batch, attention_mask=torch.tensor([[1, 1, 1, 0, 0, 0], [1] * 6])).loss
    torch.testing.assert_close(prepared.mean_loss(model, batch), reference)


def test_rows_with_no_label_are_counted_by_cause(tmp_path):
    rows = [
        {"prompt": "1234", "completion": "56789"},
        {"prompt": "12345678", "completion": "9"},
        {"prompt": "1", "completion": " "},
        {"messages": CHAT[:2]},
    ]
    prepared = sft(tmp_path, rows, seq_len=8)
    assert prepared.unusable == {"no label left within data.seq_len": 1, "no answer": 2}
    assert (len(prepared.view), learned(prepared)) == (1, "5678")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "x" * 300, "completion": "y"}, "no label left"),
        ({"prompt": "x", "completion": {"a": 1}}, r'line 1: field "completion" is an object'),
        ({"messages": [{"who": "human", "says": "hi"}]}, r'line 1: message 1 .*\(found "who", "says"\)'),
        ({"messages": "hello"}, "line 1: .* not JSON"),
        ({"messages": [{"role": "assistant", "content": True}]}, "line 1: text in message 1 .* not text"),
        ({"title": "x", "body": "y"}, "data.columns"),
    ],
)
def test_broken_rows_are_refused_with_their_place(tmp_path, row, message):
    with pytest.raises(DataError, match=message):
        sft(tmp_path, [row])


@pytest.mark.parametrize("template", ["chatml", "{% for %}"])
def test_a_template_that_is_not_one_is_refused(tmp_path, template):
    with pytest.raises(ConfigError, match=r"task.chat_template"):
        sft(tmp_path, [{"messages": CHAT}], task={"chat_template": template})


@given(st.lists(st.integers(1, 50), max_size=80))
def test_packing_places_each_row_once_and_leaves_no_two_packs_that_would_fit_in_one(lengths):
    packs = pack_rows(np.array(lengths, np.int64), 50)
    filled = sorted(sum(lengths[row] for row in pack) for pack in packs)
    assert sorted(row for pack in packs for row in pack) == list(range(len(lengths)))
    assert max(filled, default=0) <= 50
    assert len(filled) < 2 or filled[0] + filled[1] > 50


_SMALL = {
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": 4},
    "gemma3_text": {"head_dim": 8, "sliding_window": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}


@pytest.mark.parametrize("model_type", PACKABLE)
def test_packed_rows_give_the_loss_that_they_give_apart(tmp_path, model_type):
    rows = [{"prompt": "abc"[: 1 + n % 3], "completion": "defghijk"[n:]} for n in range(6)]
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 16} | ({} if model_type == "gpt_neox" else {"num_key_value_heads": 2})
    prepared = {}
    for packing in (False, True):
        config = recipe_config(tmp_path, "sft", rows=rows, data={"seq_len": 24}, task={"packing": packing})
        config["model"]["config"] = {"model_type": model_type, **sizes, **_SMALL.get(model_type, {})}
        prepared[packing] = Prepared(config)
    model = initial_model(prepared[True].task).eval()
    packed, apart = prepared[True].batch(range(len(prepared[True].view))), prepared[False].batch(range(6))
    assert 1 < len(packed["input_ids"]) < 6
    assert prepared[True].task.counts(packed) == prepared[False].task.counts(apart)
    torch.testing.assert_close(
        prepared[True].mean_loss(model, packed), prepared[False].mean_loss(model, apart)
    )


def test_packing_is_refused_for_a_model_that_would_mix_rows(tmp_path):
    with pytest.raises(ConfigError, match=r"task.packing: a retnet model"):
        Prepared(recipe_config(tmp_path, "retnet", task={"type": "sft", "packing": True}))


def test_rows_that_lose_part_of_their_answer_are_reported_from_the_cache_too(tmp_path):
    rows = [{"prompt": "1234", "completion": answer} for answer in ("5", "567", "5678", "56789abc")]
    for _ in range(2):
        remarks = sft(tmp_path, rows, seq_len=8).job.data.remarks()
        assert "data.train: 2 row(s) cut short: the answer runs past data.seq_len" in remarks


def test_the_template_is_given_the_configs_date_and_options(tmp_path):
    task = {
        "chat_template": template(head="{{ strftime_now('%F') }} {{ mood }}"),
        "template_options": {"mood": "calm"},
    }
    for day, shown in ((None, "2026-01-01 calm"), ("2024-07-26", "2024-07-26 calm")):
        prepared = sft(tmp_path, [{"messages": CHAT}], task=task | {"template_date": day})
        assert prepared.task.describe(prepared.sample(0))["input_ids"].startswith(shown)


@pytest.mark.parametrize("are_lost", [False, True])
@pytest.mark.parametrize(
    "answer",
    [assistant([{"type": "text", "text": "Noon"}]), assistant(tool_calls=[{"name": "tide"}])],
    ids=["now mended", "now refused"],
)
def test_a_run_of_the_first_release_keeps_its_tokens_and_is_warned(tmp_path, monkeypatch, answer, are_lost):
    task = {"chat_template": template(head="{{ strftime_now('%F') }}")}
    config = recipe_config(
        tmp_path, "sft", rows=[{"messages": [user("Tide?"), answer]}], task=task, data={"seq_len": 128}
    )
    with monkeypatch.context() as release:
        release.setattr(Sft, "encoder", lambda task: ConversationEncoder(task.tokenizer, 128, date.today()))
        began = Prepared(config)
    began.job.register(Run(began.job.config.run_location))
    tokens = began.sample(0)["input_ids"].tolist()
    if are_lost:
        shutil.rmtree(tmp_path / "runs/.tokens")
    resumed = Prepared(config)
    assert resumed.sample(0)["input_ids"].tolist() == tokens
    assert any("tokens that it began with" in remark for remark in resumed.job.data.remarks())


def test_an_export_stops_at_what_ends_a_turn(tmp_path):
    config = recipe_config(tmp_path, "sft", task={"chat_template": template(end="<sep>")}, train={"steps": 2})
    train_locally(config)
    export(Run.open(tmp_path / "runs" / config["name"]), tmp_path / "model")
    assert GenerationConfig.from_pretrained(tmp_path / "model").eos_token_id == [257, 260]
