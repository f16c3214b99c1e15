import dataclasses
import json

import pytest

from elastic.config.from_trainer import Conversion
from elastic.config.from_trainer.command import read_trainer_arguments
from elastic.config.load import load_config
from elastic.errors import ConfigError

SCRIPT = """#!/bin/bash
export RATE=3e-5
OUT="/scratch/runs"
# --learning_rate 1 --bf16 --a --b --c --d --e --f --g --h --i --j --k --l --m --n --o --p --q --r --s
torchrun --nproc-per-node=4 --nnodes 2 examples/run_clm.py \\
  --model_name_or_path gpt2 --train_file "my data/train.jsonl" --block_size 256 \\
  --output_dir ${OUT}/clm --learning_rate $RATE --warmup_ratio 0.03 --bf16 --fp16 False \\
  --per_device_train_batch_size 2 --gradient_accumulation_steps 3 --max_steps 1000 \\
  --eval_strategy steps --eval_steps 0.1 --save_strategy epoch --report_to wandb mlflow neptune \\
  --use_peft --lora_target_modules q_proj v_proj --logging_steps 10 --hub_token hf_secret \\
  --neftune_noise_alpha 5 --seed $UNSET 2>&1 | tee --append log
"""


def convert(*words, workers=None):
    return Conversion(read_trainer_arguments(list(words)), workers)


@pytest.mark.parametrize(("newline", "continuation"), [("\n", "\\"), ("\r\n", "^")], ids=["bash", "cmd"])
def test_a_launch_script_becomes_the_same_run(tmp_path, newline, continuation):
    (tmp_path / "launch").write_bytes(SCRIPT.replace("\\", continuation).replace("\n", newline).encode())
    conversion = convert(str(tmp_path / "launch"))
    config = load_config(conversion.config)
    assert (config.run_location, config.model.name) == ("/scratch/runs/clm", "gpt2")
    assert (config.data.train, config.data.seq_len) == (["my data/train.jsonl"], 256)
    assert (config.train.global_batch, config.train.micro_batch, config.cluster.max_workers) == (48, 2, 8)
    assert (config.train.steps, config.train.precision, config.optimizer.lr) == (1000, "bf16", 3e-5)
    assert (config.schedule.warmup, config.eval.every, config.checkpoint.every) == (0.03, 100, "epoch")
    assert config.model.lora.target_modules == ["q_proj", "v_proj"]
    assert config.tracking.wandb and config.tracking.mlflow
    assert [line.split()[0] for line in conversion.unmapped] == ["seed", "report_to", "neftune_noise_alpha"]
    assert conversion.not_needed == ["logging_steps", "hub_token"]
    assert "hf_secret" not in repr(vars(conversion) | {"_left": None})


def test_flags_one_string_of_them_and_json_agree(tmp_path):
    flags = ["--learning_rate", "2e-4", "--num_train_epochs=2", "--gradient_checkpointing"]
    values = json.dumps({"learning_rate": 2e-4, "num_train_epochs": 2, "gradient_checkpointing": True})
    (tmp_path / "args.json").write_text(values)
    forms = [flags, ["--", *flags], [" ".join(flags)], [values], [str(tmp_path / "args.json")]]
    configs = [convert(*form).config for form in forms]
    assert all(config == configs[0] for config in configs)
    assert configs[0]["train"]["activation_checkpointing"]


def test_trainers_own_defaults_are_written_out_and_none_is_listed_as_unmapped():
    from transformers import TrainingArguments

    defaults = {
        field.name: field.default
        for field in dataclasses.fields(TrainingArguments)
        if field.default is not dataclasses.MISSING
    }
    assert Conversion(defaults).config == Conversion({}).config
    assert Conversion(defaults).unmapped == []


def test_the_global_batch_says_when_it_assumed_one_device():
    flags = "--per_device_train_batch_size 4"
    assert any("--workers" in note for note in convert(flags).notes)
    assert convert(flags, workers=3).config["train"]["global_batch"] == 12


def test_the_scheduler_of_a_deepspeed_file_wins_as_it_does_in_trainer():
    conversion = convert("--deepspeed configs/deepspeed/zero2-auto.json --lr_scheduler_type cosine")
    assert load_config(conversion.config).schedule.type == "WarmupDecayLR"


@pytest.mark.parametrize("flags", ["--optim paged_adamw_8bit", "--lr_scheduler_type cosine_with_restarts"])
def test_a_choice_that_has_no_counterpart_is_listed_with_advice(flags):
    (line,) = convert(flags).unmapped
    assert line.startswith(flags.removeprefix("--").replace(" ", " = ") + ": ")


def test_a_pickle_of_the_arguments_is_never_loaded():
    with pytest.raises(ConfigError, match="is a pickle"):
        convert("out/training_args.bin")


@pytest.mark.parametrize("token", ["<|im_end|>", "</s>", "a|b;c&d#e>f"])
def test_a_value_that_looks_like_shell_syntax_is_a_value(token):
    expected = {"eos_token": token, "learning_rate": 2e-4}
    assert read_trainer_arguments(["--eos_token", token, "--learning_rate", "2e-4"]) == expected
    for quote in "'\"":
        assert read_trainer_arguments([f"--eos_token {quote}{token}{quote} --learning_rate 2e-4"]) == expected


@pytest.mark.parametrize(
    "script",
    [
        "EOS='<|im_end|>'\ntrain --eos_token $EOS --seed 2",
        "train --eos_token '<|im_end|>' > 'my log' 2>&1 --seed 2 &",
        "cd work && train --eos_token '<|im_end|>' --seed 2|tee --append log",
        "--eos_token '<|im_end|>' # Qwen's\n--seed 2",
    ],
)
def test_shell_syntax_costs_no_flag(script):
    assert read_trainer_arguments([script]) == {"eos_token": "<|im_end|>", "seed": 2}


@pytest.mark.parametrize(
    "script",
    [
        'LORA="\n  --lora_r 4\n"\npython t.py --seed 2 $LORA',
        'A=(\n  --lora_r 4  # it\'s small\n)\nA+=(--seed 2)\npython t.py "${A[@]}" "$@"',
        'A="--lora_r 4"\nA+=" --seed ${SEED:-2}"\npython -u t.py ${A}',
        "cat <<EOF\nit's --a --b\nEOF\necho --a --b\npython t.py --lora_r=4 \\\n# --x 1 \\\n --seed 2",
        'C="python t.py --lora_r 4 --seed 2"\nsrun bash -c "$C"',
        "pip install --quiet --user --no-deps x\npython t.py --lora_r 4 --seed 2 --output_dir None",
    ],
)
def test_flags_are_found_however_the_script_assembles_them(script):
    found = read_trainer_arguments([script])
    assert (found["script"], found["lora_r"], found["seed"]) == ("t.py", 4, 2)


@pytest.mark.parametrize(
    ("launch", "devices"),
    [
        ("CUDA_VISIBLE_DEVICES=0,2,3 python", 3),
        ("export NNODES=2; NPROC_PER_NODE=4 python", 8),
        ("CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 1", 1),
        ("deepspeed --include a:0,1@b:4,5,6", 5),
        ("accelerate launch --config_file zero.yaml", 6),
    ],
)
def test_the_devices_are_counted_from_the_launcher_or_the_environment(tmp_path, launch, devices):
    (tmp_path / "zero.yaml").write_text("{distributed_type: MULTI_GPU, num_processes: 6}")
    (tmp_path / "go.sh").write_text(f"{launch} t.py --per_device_train_batch_size 1")
    assert convert(str(tmp_path / "go.sh")).config["train"]["global_batch"] == devices


def test_a_file_that_the_command_names_is_read_and_later_flags_win(tmp_path):
    (tmp_path / "args.yaml").write_text("{learning_rate: 1e-4, seed: 1, max_steps: 5}")
    (tmp_path / "go.sh").write_text("trl sft --config args.yaml --seed 2 --max_steps 6")
    config = convert(str(tmp_path / "go.sh"), "--max_steps", "7").config
    assert (config["optimizer"]["lr"], config["seed"], config["train"]["steps"]) == (1e-4, 2, 7)
    with pytest.raises(ConfigError, match=r"cannot read gone\.yaml"):
        convert("trl sft --config gone.yaml --seed 2")
    with pytest.raises(ConfigError, match=r"cannot read gone\.sh"):
        convert("gone.sh", "--seed", "2")


def test_what_a_script_leaves_open_is_said():
    first = "if x; then R=4; else R=8; fi\npython a.py --output_dir a --lora_r $R $MORE"
    conversion = convert(f"{first}\npython b.py --output_dir b")
    assert "1 other such command" in conversion.notes[0]
    assert "sets R more than once" in conversion.notes[1]
    assert conversion.unmapped == ["$MORE: the script does not set it, and it may hold any flags"]


def test_variables_that_double_each_other_are_refused_quickly():
    with pytest.raises(ConfigError, match="expand to over 4 MiB"):
        convert("A=x\n" + "A=$A$A\n" * 99 + "python t.py --seed $A")
