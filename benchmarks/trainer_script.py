"""An ordinary Trainer script, but that its command line says which library's Trainer to import.

python benchmarks/trainer_script.py transformers|elastic classifier|causal FOLDER STEPS [SETTINGS]
"""

import importlib
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset

LENGTH, BATCH, ACCUMULATION, MOST_WORKERS = 128, 4, 2, 2


class Clock(transformers.TrainerCallback):
    """Each rank notes when its steps ended, and its peak memory so far."""

    def on_step_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        with Path(args.output_dir, f"rank-{args.process_index}.jsonl").open("a") as file:
            print(json.dumps([time.time(), peak_megabytes()]), file=file)


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(library: str, kind: str, folder: str, steps: int, settings: dict[str, Any]) -> None:
    transformers.set_seed(0)
    if kind == "classifier":
        sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
        model = transformers.BertForSequenceClassification(
            transformers.BertConfig(intermediate_size=1024, **sizes)
        )
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=256, n_layer=4, n_head=4))
    tokens = torch.randint(model.config.vocab_size, (steps * BATCH * ACCUMULATION * MOST_WORKERS, LENGTH))
    labels = tokens[:, 0] % 2 if kind == "classifier" else tokens
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        logging_steps=10,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        ddp_find_unused_parameters=False,
    )
    rows = Dataset.from_dict({"input_ids": tokens.tolist(), "labels": labels.tolist()})
    trainer = importlib.import_module(library).Trainer(
        model, arguments, train_dataset=rows, callbacks=[Clock()], **settings
    )
    trainer.train()
    Path(folder, "script.json").write_text(json.dumps(peak_megabytes()))


if __name__ == "__main__":
    library, kind, folder, steps, *rest = sys.argv[1:]
    main(library, kind, folder, int(steps), {"elastic": json.loads(rest[0])} if rest else {})
