"""A conversion is the same kind of run, or a refusal."""

import json
from pathlib import Path

import pytest

from elastic.config.from_trainer import Conversion
from elastic.config.from_trainer.command import read_trainer_arguments
from elastic.config.load import load_config
from elastic.config.validation import validate_section
from elastic.errors import ConfigError

FACTORY = "llamafactory-cli train --do_train --model_name_or_path m --dataset tides"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(command, *more, task=None):
    return Conversion(read_trainer_arguments([command, *more]), task=task)


def converted(command, *more, task=None):
    from elastic.tasks.registry import task_class

    config = load_config(convert(command, *more, task=task).config)
    validate_section(task_class(config.task.type).Options, config.task.options, "task")
    return config


def list_sets(**sets):
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(sets))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("python run_glue.py --model_name_or_path m", "classification"),
        ("python go.py --task_name mrpc", "task_name points to classification"),
        ("python text-classification/go.py --seed 1", "classification"),
        ("python go.py --model_name_or_path google-bert/bert-base-cased", "does not look like"),
        ("python go.py --model_name_or_path google/flan-t5-base", "does not look like"),
        ("python run_qa.py --seed 1", "question answering"),
        ("python run_summarization.py --seed 1", "sequence-to-sequence"),
        ("python train_lora_t5.py --data_path a.json", "sequence-to-sequence"),
        ("trl dpo --seed 1", "preferences"),
        ("python -m trainers.train_kto --seed 1", "preferences"),
        ("python go.py --beta 0.1", "preferences"),
        ("--dataset_name a/b --output_dir Qwen-DPO", "preferences"),
        (f"{FACTORY} --stage rm", "not stage rm"),
        (f"{FACTORY} --stage $STAGE", "stage = $STAGE"),
        (f"{FACTORY} --finetuning_type freeze", "finetuning_type = freeze"),
        (f"{FACTORY} --train_on_prompt", "train_on_prompt"),
        (f"{FACTORY} --use_badam", "use_badam"),
        (f"{FACTORY} --mask_history", "mask_history"),
        (f"{FACTORY} --quantization_bit 4", "quantization_bit = 4"),
        (f"{FACTORY} --adapter_name_or_path a --create_new_adapter", "adapter_name_or_path"),
        (f"{FACTORY} --adapter_name_or_path a --finetuning_type full", "adapter_name_or_path"),
        (f"{FACTORY} --train_from_scratch", "train_from_scratch"),
        ("python run_clm.py --do_eval", "does not train"),
        ("python run_clm.py --config_name gpt2", "config_name"),
        ("python go.py --resume out/checkpoint-5", "would start again"),
        ("python run_clm.py --resume_from_checkpoint $LAST", "resume_from_checkpoint"),
        ("python go.py --seed 1 $LORA_FLAGS", "$LORA_FLAGS"),
        ("python go.py --freeze_layers 4", "model.freeze"),
        ("trl sft --use_peft --use_dora", "use_dora"),
        ("trl sft --use_peft --load_in_4bit", "load_in_4bit"),
        ("trl sft --use_peft --lora_task_type SEQ_CLS", "lora_task_type"),
        ("trl sft --loss_type dft", "loss_type"),
        ("trl sft --completion_only_loss false", "no loss on prompts"),
        ("trl sft --dataset_name a/b --dataset_train_split 'train[:1%]'", "no slice"),
        ("python train_lora.py --data_path a.json --lora_bias all", "lora_bias"),
        ("python train_lora.py --data_path a.json --q_lora True", "q_lora"),
    ],
)
def test_a_run_that_would_become_another_is_refused(command, cause):
    with pytest.raises(ConfigError) as refusal:
        convert(command)
    assert cause in str(refusal.value)


def test_a_refusal_is_lifted_by_switching_the_flag_off_or_naming_the_task():
    assert converted("trl sft --use_peft --load_in_4bit", "--load_in_4bit", "false").model.lora
    assert converted("python train_qa.py --seed 1", task="sft").task.type == "sft"


@pytest.mark.parametrize(
    ("command", "task"),
    [
        ("python run_clm.py --seed 1", {"type": "causal_lm"}),
        ("python run_mlm.py --model_name_or_path roberta-base", {"type": "mlm"}),
        (
            "python go.py --mlm_probability 0.3 --line_by_line",
            {"type": "mlm", "mask_probability": 0.3, "packing": False},
        ),
        ("python run_t5_mlm_flax.py --mlm_probability 0.2", {"type": "t5", "noise_density": 0.2}),
        ("trl sft --packing", {"type": "sft", "packing": True}),
        ("trl sft --dataset_text_field body", {"type": "causal_lm"}),
        ("python go.py --data_path chats.json", {"type": "sft"}),
        ("python pretrain_gpt.py --data-path web", {"type": "causal_lm"}),
        (FACTORY, {"type": "sft"}),
        (f"{FACTORY} --stage pt", {"type": "causal_lm"}),
    ],
)
def test_the_task_is_what_the_command_trains(command, task):
    assert converted(command).task.model_dump() == task


@pytest.mark.parametrize(
    ("command", "lora"),
    [
        ("trl sft --use_peft", (16, 32, 0.05, None)),
        ("trl sft --lora_r 4", None),
        ("python go.py --lora_r 4 --lora_target_modules q,v", (4, 32, 0.05, ["q", "v"])),
        ("python go.py --lora_r 4 --use_lora False", None),
        ("python go.py --lora_r 0", None),
        ("python fastchat/train/train_lora.py --seed 1", (8, 16, 0.05, None)),
        (FACTORY, (8, 16, 0, "all-linear")),
        (f"{FACTORY} --lora_rank 32 --lora_target all", (32, 64, 0, "all-linear")),
        (f"{FACTORY} --finetuning_type full --lora_rank 32", None),
    ],
)
def test_the_same_weights_train_with_each_tools_own_defaults(command, lora):
    found = converted(command).model.lora
    assert (found and (found.r, found.alpha, found.dropout, found.target_modules)) == lora


def test_a_script_in_fastchats_style_is_carried_over_whole():
    command = (
        "torchrun --nproc_per_node 2 tune.py --model_name_or_path m --data_path tides.json "
        "--model_max_length 900 --lora_r 4 --fsdp 'full_shard auto_wrap' --attn_implementation sdpa"
    )
    config = converted(command)
    assert (config.data.train, config.data.seq_len, config.model.lora.r) == (["tides.json"], 900, 4)
    assert (config.zero_stage, config.model.config) == (3, {"attn_implementation": "sdpa"})
    assert convert(command).unmapped == []


def test_trls_data_set_tokens_and_template_are_carried_over():
    Path("chat.jinja").write_text("{{ messages }}")
    config = converted(
        "trl sft --dataset_name acme/chats --dataset_config en --eval_strategy epoch --pad_token [PAD] "
        "--chat_template_path chat.jinja --dtype bfloat16"
    )
    assert config.data.train == ["hf://datasets/acme/chats?config=en"]
    assert config.data.eval == ["hf://datasets/acme/chats?config=en&split=test"]
    assert (config.data.seq_len, config.optimizer.lr, config.train.precision) == (1024, 2e-5, "bf16")
    assert config.model.token_roles == {"pad": "[PAD]"}
    assert config.task.options == {"chat_template": "{{ messages }}"}


def test_llama_factorys_sets_are_looked_up_with_their_columns_and_shares():
    list_sets(
        tides={"file_name": "t.json", "columns": {"prompt": "ask", "response": "output", "query": None}},
        ports={
            "hf_hub_url": "acme/ports",
            "split": "all",
            "tags": {"user_tag": "sailor", "role_tag": "from"},
        },
    )
    config = converted(
        f"{FACTORY},ports --mix_strategy interleave_over --interleave_probs 0.9,0.1 --val_size 0.1 "
        "--adapter_name_or_path old --add_special_tokens '<a>,<b>' --flash_attn fa2"
    )
    tides, ports = config.data.train
    assert (tides.files, tides.weight) == (["data/t.json"], 0.9)
    assert tides.columns == {"instruction": "ask", "input": None}
    assert (ports.files, ports.weight) == (["hf://datasets/acme/ports?split=all"], 0.1)
    assert config.task.options == {"roles": {"sailor": "user"}}
    assert (config.data.eval_fraction, config.data.seq_len) == (0.1, 2048)
    assert (config.model.lora.adapter, config.model.add_special_tokens) == ("old", ["<a>", "<b>"])
    assert config.model.config == {"attn_implementation": "flash_attention_2"}


@pytest.mark.parametrize(
    "entry", [{"columns": {"images": "pictures"}}, {"tags": {"content_tag": "said"}}, {"file_name": None}]
)
def test_a_listed_set_that_cannot_be_read_as_it_was_is_refused(entry):
    list_sets(tides={"file_name": "t.json"} | entry)
    with pytest.raises(ConfigError, match="dataset = tides"):
        convert(FACTORY)


def test_a_listed_set_of_preferences_leads_to_dpo():
    list_sets(tides={"file_name": "t.json", "columns": {"chosen": "good", "rejected": "bad"}})
    with pytest.raises(ConfigError, match="preference pairs; for task dpo"):
        convert(FACTORY)


def test_a_text_column_that_sft_would_not_read_is_listed():
    (line,) = convert("trl sft --dataset_text_field dialog --assistant_only_loss").unmapped
    assert line.startswith("dataset_text_field = dialog")
