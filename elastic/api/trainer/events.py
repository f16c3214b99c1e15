"""Trainer's events, logs and evaluations, raised in its own order from the loop's hooks."""

import io
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from transformers import TrainerControl, TrainerState

from elastic.api.trainer.attributes import Attributes, heard_by
from elastic.api.trainer.batches import Inputs
from elastic.api.trainer.evaluation import Place, Predict
from elastic.api.trainer.task import ScriptTask
from elastic.errors import ConfigError
from elastic.ranks import Ranks
from elastic.runs.segments import Row
from elastic.training.callbacks import Callback, Context, Control
from elastic.training.step.evaluation import Score
from elastic.training.step.passes import MicroBatchRunner, Pass

NAME = "Trainer"
LOG = "log_history"
"""The key in a row's `logged` that has the entries of its step."""
RECENT_LOGS = 100
"""A worker keeps no more, so that a checkpoint does not grow with the run's age."""
CARRIED = (
    *("epoch", "global_step", "log_history", "total_flos", "num_input_tokens_seen"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
"""The fields of `TrainerState` that do not follow from the arguments."""
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")
_IN_EVERY_ROW = {"loss", "grad_norm", "learning_rate", "epoch", "step", "num_input_tokens_seen"}


class Mean(BaseModel):
    total: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.total, self.count = self.total + value, self.count + 1

    @property
    def value(self) -> float:
        return self.total / self.count if self.count else math.nan


class Remembered(BaseModel):
    """Saved with the weights."""

    format: int = 1
    state: dict[str, Any] = {}
    callbacks: dict[str, Any] = {}
    ended: list[str] = []
    """The callbacks that were shown `on_train_end` in the workers, at this step."""
    loss: Mean = Mean()
    loss_since_log: Mean = Mean()


def new_state(trainer: Any, steps: int, steps_per_epoch: int) -> TrainerState:
    state = TrainerState(
        max_steps=steps,
        num_train_epochs=-(-steps // steps_per_epoch),
        train_batch_size=trainer.args.per_device_train_batch_size,
        is_local_process_zero=trainer.is_local_process_zero(),
        is_world_process_zero=trainer.is_world_process_zero(),
    )
    state.compute_steps(trainer.args, steps)
    return state


class Events(Callback):
    """As under `torchrun`, every rank runs the script's callbacks. Rank 0's state is the one that is kept."""

    every_rank = True

    def __init__(self, flos_per_token: int) -> None:
        self._flos_per_token, self._remembered = flos_per_token, Remembered()
        self._printed = io.StringIO()
        self._unrecorded: list[dict[str, Any]] = []
        self._warned: set[str] = set()
        self._step_logs: list[dict[str, Any]] = []
        self._seen_logs = 0
        self._ends_epoch = self._has_ended_epoch = self._has_logged = False

    @property
    def name(self) -> str:
        return NAME

    def attach(self, task: ScriptTask, runner: MicroBatchRunner, ranks: Ranks) -> None:
        self._task, self._runner, self._ranks, self._trainer = task, runner, ranks, task.trainer
        self._attributes = Attributes(self._trainer.callback_handler.callbacks)

    def load_state_dict(self, state: Any) -> None:
        self._remembered = Remembered(**state)

    def state_dict(self) -> Any:
        state = {field: getattr(self._trainer.state, field) for field in CARRIED}
        return self._remembered.model_dump() | {"state": _plain(state), "callbacks": self._attributes.dump()}

    def on_start(self, context: Context) -> None:
        trainer, self._steps_per_epoch = self._trainer, int(context.steps_per_epoch)
        self._trains = [one.requires_grad for one in context.model.parameters()]
        self._parameters = dict(context.model.named_parameters())
        trainer.state = new_state(trainer, context.total, self._steps_per_epoch)
        trainer.control = TrainerControl()
        trainer.elastic_place = Place(
            self._predict,
            self._ranks,
            lambda: context.still_alive(trainer.state.global_step),
            is_sharded=context.task.config.zero_stage == 3,
        )
        self._restore()
        with self._listening():
            self._raise("on_train_begin")
            if not context.step and trainer.args.eval_on_start:
                trainer.evaluate(ignore_keys=trainer.ignore_keys_for_eval)
            if context.step % self._steps_per_epoch:
                self._restore()
                self._raise("on_epoch_begin")
            if context.step:
                # Those two may set the worker up, but the run has been through them already.
                self._restore()

    def on_step_begin(self, step: int) -> None:
        with self._listening():
            if (step - 1) % self._steps_per_epoch == 0:
                self._raise("on_epoch_begin")
            self._raise("on_step_begin")

    def on_step(self, row: Row, control: Control) -> None:
        trainer, state, step = self._trainer, self._trainer.state, row["step"]
        epochs, within = divmod(step, self._steps_per_epoch)
        state.global_step = step
        state.epoch = epochs + within * self._task.config.train.micro_batches / len(self._task.batches)
        state.total_flos += self._flos_per_token * row["tokens"]
        state.num_input_tokens_seen += row["tokens"] * (trainer.args.include_num_input_tokens_seen != "no")
        if math.isfinite(row["loss"]) or not trainer.args.logging_nan_inf_filter:
            self._remembered.loss.add(row["loss"])
            self._remembered.loss_since_log.add(row["loss"])
        trainer.optimizer.show(row["lr"])
        self._row, self._step_logs, self._remembered.ended = row, [], []
        self._ends_epoch, self._has_ended_epoch, self._has_logged = not within, False, False
        with self._listening():
            self._raise("on_step_end")
            self._go_on(control, control.evaluate)
        self._report(control)

    def evaluate(self, still_alive: Callable[[], None]) -> Score | None:
        """The loop offers to evaluate at the run's end too, but here the callbacks decide."""
        asked = torch.tensor(self._trainer.control.should_evaluate)
        if not self._ranks.tally({"asked": asked})["asked"]:
            return None
        with self._listening():
            return self._evaluate()

    def on_evaluate(self, row: Row, control: Control) -> None:
        with self._listening():
            self._go_on(control, None)
        self._report(control)

    def _go_on(self, control: Control, ask_for_evaluation: Callable[[], None] | None) -> None:
        """Do what the callbacks ask, and end the epoch if it is time. The loop makes the first evaluation."""
        trainer = self._trainer
        if trainer.control.should_log and not self._has_logged:
            self._log()
        if trainer.control.should_evaluate:
            if ask_for_evaluation:
                ask_for_evaluation()
                return
            self._evaluate()
        if trainer.control.should_save:
            control.save()
            self._raise("on_save")
        if (self._ends_epoch or trainer.control.should_training_stop) and not self._has_ended_epoch:
            self._has_ended_epoch = True
            self._raise("on_epoch_end")
            self._go_on(control, ask_for_evaluation)
        elif trainer.control.should_training_stop and not self._remembered.ended:
            self._end_here(control)

    def _end_here(self, control: Control) -> None:
        """The script's own copy of a callback does not have the file that it has opened in a worker."""
        self._remembered.ended = ended = self._attributes.with_handles()
        with heard_by(self._trainer.callback_handler, ended):
            self._raise("on_train_end")
        if ended and self._trainer.args.load_best_model_at_end:
            control.warn(
                f"on_train_end of {', '.join(ended)} ran in the workers, and saw the last weights and not "
                "the best; use the best after train() has returned"
            )

    def _log(self) -> None:
        row, loss = self._row, self._remembered.loss_since_log.value
        self._remembered.loss_since_log, self._has_logged = Mean(), True
        rate = self._trainer.optimizer.get_last_lr()[0]
        self._trainer.log({"loss": loss, "grad_norm": row["grad_norm"], "learning_rate": rate})

    def _evaluate(self) -> Score:
        trainer, args = self._trainer, self._trainer.args
        metrics = trainer.evaluate(ignore_keys=trainer.ignore_keys_for_eval)
        trainer.control.should_evaluate = False
        rank_key = self._judge(metrics) if args.metric_for_best_model else None
        numbers = {
            name.removeprefix("eval_"): float(value)
            for name, value in metrics.items()
            if isinstance(value, int | float) and name != "epoch" and not name.endswith(_TIMINGS)
        }
        sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
        by_set = {name: numbers.pop(f"{name}_loss") for name in sets if f"{name}_loss" in numbers}
        loss = numbers.pop("loss", sum(by_set.values()) / len(by_set) if by_set else math.nan)
        return Score(loss, by_set or {"eval": loss}, numbers, rank_key)

    def _judge(self, metrics: dict[str, Any]) -> float:
        """Note a new best. Returns the metric, signed so that lower is better."""
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        if name not in metrics:
            raise ConfigError(
                f"metric_for_best_model is {args.metric_for_best_model}, but the evaluation gave only "
                f"{', '.join(metrics)}"
            )
        value, sign = float(metrics[name]), -1 if args.greater_is_better else 1
        is_best = math.isfinite(value) and (
            state.best_metric is None or sign * value < sign * state.best_metric
        )
        if is_best:
            state.best_metric, state.best_global_step = value, state.global_step
            state.best_model_checkpoint = None
        if args.save_strategy == "best":
            trainer.control.should_save = is_best
        return sign * value

    def _predict(self, predict: Predict, inputs: Inputs, seed: int) -> Any:
        task, runner = self._task, self._runner
        with runner.eval_mode(), self._trainer.accelerator.alone(), task.autocast():
            one = Pass(0, task.in_precision(inputs), {}, seed, filler=False)
            return runner.without_graph(predict, one)

    def _report(self, control: Control) -> None:
        trainer = self._trainer
        self._refuse_changes()
        if self._unrecorded:
            self._step_logs, self._unrecorded = self._step_logs + self._unrecorded, []
            own = {key: value for entry in self._step_logs for key, value in entry.items() if _is_own(key)}
            control.log(own | {LOG: self._step_logs})
        if printed := self._printed.getvalue().rstrip():
            control.say(printed)
        self._printed = io.StringIO()
        for path in sorted(self._attributes.lost - self._warned):
            control.warn(
                f"{path} cannot be saved, so a restart will lose it; keep numbers, text and lists there"
            )
        self._warned |= self._attributes.lost
        if trainer.control.should_training_stop and trainer.state.global_step < trainer.state.max_steps:
            control.stop("a callback set should_training_stop")

    def _refuse_changes(self) -> None:
        control = self._trainer.control
        if control.should_epoch_stop and not (self._ends_epoch or control.should_training_stop):
            raise ConfigError(
                "a callback set should_epoch_stop, but each step's batch is fixed in advance; set "
                "should_training_stop, or train on a smaller data set"
            )
        if self._trainer.optimizer.was_changed():
            raise ConfigError(
                "a callback changed the optimizer's param_groups, but they are fixed in advance; for the "
                "rate, give a scheduler in `optimizers`"
            )
        for (name, parameter), trains in zip(self._parameters.items(), self._trains, strict=True):
            if parameter.requires_grad != trains:
                raise ConfigError(
                    f"a callback changed requires_grad of {name}, but the optimizer's state is already laid "
                    "out; train each phase with its own output_dir"
                )

    def _raise(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(
            trainer.args, trainer.state, trainer.control
        )

    def _restore(self) -> None:
        vars(self._trainer.state).update(_plain(self._remembered.state))
        self._attributes.load(self._remembered.callbacks)
        self._seen_logs = len(self._trainer.state.log_history)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """Keep what is printed for the script's terminal, and what is logged for the step's row."""
        with redirect_stdout(self._printed):
            yield
        history = self._trainer.state.log_history
        self._unrecorded += _plain(history[self._seen_logs :])
        del history[:-RECENT_LOGS]
        self._seen_logs = len(history)


def _is_own(key: str) -> bool:
    """Whether the script has added it, so that the trackers would not have it otherwise."""
    return key not in _IN_EVERY_ROW and not key.startswith("eval_")


def _plain(value: Any) -> Any:
    as_json = partial(json.dumps, default=lambda one: one.tolist() if hasattr(one, "tolist") else str(one))
    return json.loads(as_json(value))
