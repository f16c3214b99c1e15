"""A Trainer script with its classes in `__main__`, and a module of its own beside it."""

SCRIPT = """
import json, sys
import torch
from transformers import TrainerCallback, TrainingArguments
from LIBRARY import Trainer
from beside import point

class Points:
    def __len__(self):
        return 30
    def __getitem__(self, index):
        return point(index)

class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def forward(self, x, labels):
        return {"y": self.layer(x)[:, 0]}

class Mine(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return (model(**inputs)["y"] - inputs["labels"]).square().mean()

class Steps(TrainerCallback):
    def __init__(self):
        self.seen = []
    def on_step_end(self, args, state, control, **kwargs):
        self.seen.append(state.global_step)

torch.manual_seed(0)
model, steps = Line(), Steps()
args = TrainingArguments(
    sys.argv[1], 2, 1.0, gradient_accumulation_steps=2, learning_rate=0.1, logging_steps=4, save_steps=2
)
trainer = Mine(model, args, train_dataset=Points(), callbacks=[steps], **json.loads(sys.argv[2]))
loss = trainer.train().training_loss
json.dump([steps.seen, [loss, *model.layer.weight[0].tolist()]], open(sys.argv[1] + "/result.json", "w"))
"""
BESIDE = """
import torch

def point(index):
    return {"x": torch.tensor([index / 9, index % 3]), "labels": index / 5}
"""


def write_script(folder, library):
    """Its arguments are the output folder, and JSON of more arguments for the trainer."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text(SCRIPT.replace("LIBRARY", library))
    (folder / "beside.py").write_text(BESIDE)
