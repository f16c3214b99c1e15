"""Callbacks that workers can import."""

import json
import math
from pathlib import Path

import elastic


class Diary(elastic.Callback):
    """Sums the losses as its state, and writes down every call."""

    def __init__(self, folder):
        self.folder, self.total, self.lowest = Path(folder), 0.0, math.inf

    def note(self, *entry):
        with (self.folder / f"diary-{self.rank}.jsonl").open("a") as file:
            print(json.dumps(entry), file=file)

    def entries(self, rank=0):
        path = self.folder / f"diary-{rank}.jsonl"
        return [tuple(json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []

    def on_start(self, context):
        self.rank = context.rank
        self.note("start", context.step, context.workers, self.lowest)

    def on_step_begin(self, step):
        self.note("begin", step)

    def on_step(self, row, control):
        self.total += row["loss"]
        control.log({"loss/sum": self.total})
        self.note("step", row["step"])

    def on_evaluate(self, row, control):
        control.log(gap=row["eval_loss"] - row["loss"])
        self.note("evaluate", row["step"])

    def on_save(self, commit):
        self.note("save", commit.step)

    def on_end(self, outcome):
        self.note("end", outcome.kind, outcome.step)

    def state_dict(self):
        return {"total": self.total, "lowest": self.lowest}

    def load_state_dict(self, state):
        self.total, self.lowest = state["total"], state["lowest"]


class Asks(elastic.Callback):
    """Makes each request at its step, from one rank."""

    every_rank = True

    def __init__(self, rank, **steps):
        self.asking_rank, self.steps = rank, steps

    def on_start(self, context):
        self.rank = context.rank

    def on_step(self, row, control):
        for request, step in self.steps.items():
            if (step, self.rank) == (row["step"], self.asking_rank):
                control.stop("enough") if request == "stop" else getattr(control, request)()


class Keeps(elastic.Callback):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state


class Watches(elastic.DriverCallback):
    def __init__(self):
        self.rows, self.attempts = [], []

    def on_row(self, row):
        self.rows.append(row)

    def on_attempt(self, attempt):
        self.attempts.append((attempt.reason, attempt.workers))
