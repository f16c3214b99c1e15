"""The classes that a script imports. All but `train` and the evaluation loop is `transformers`' own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, PrinterCallback, ProcessorMixin, TrainerControl, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, align_special_tokens

from elastic.api.train import follow
from elastic.api.trainer.arguments import Settings, read_settings, refusal
from elastic.api.trainer.attributes import heard_by
from elastic.api.trainer.batches import Inputs, has_index, keeping_generators
from elastic.api.trainer.evaluation import Place, Predict, evaluation_loop
from elastic.api.trainer.job import ScriptJob, prepare_script, run_of
from elastic.api.trainer.results import load_weights, restore_state, take_over
from elastic.checkpoint.catalog import Catalog, Checkpoint
from elastic.errors import ConfigError, RunStoppedError
from elastic.reports.terminal import Terminal
from elastic.runs.run import Run
from elastic.training.setup.randomness import seed_generators

_REPLACED = {
    *("TensorBoardCallback", "WandbCallback", "MLflowCallback"),  # The run's own trackers show no step twice.
    "JITCheckpointCallback",
}
_BARS = {"ProgressCallback", "NotebookProgressCallback"}


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose `train` runs on Ray Train and DeepSpeed, and resumes by itself.

    `elastic` holds our own settings, as a mapping or a file: `{"cluster.max_workers": 8}`.
    """

    control: TrainerControl
    elastic_place: Place | None = None
    """In a worker: where evaluations run."""
    ignore_keys_for_eval: list[str] | None = None

    def __init__(self, *arguments: Any, elastic: Settings = None, **named: Any) -> None:
        self.elastic_settings = read_settings(elastic)
        super().__init__(*arguments, **named)
        for callback in list(self.callback_handler.callbacks):
            kind = type(callback)
            if kind.__module__.startswith("transformers.") and kind.__name__ in _REPLACED | _BARS:
                self.remove_callback(callback)
                if kind.__name__ in _BARS:
                    self.add_callback(PrinterCallback)

    @property
    def elastic_run(self) -> Run:
        """Where the checkpoints and metrics are. The `elastic` command takes its `location`."""
        return run_of(self)

    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Start the run, or resume it, or find it finished. Afterwards the model holds its weights."""
        if trial is not None:
            raise ConfigError("hyperparameter_search is not offered; give each trial its own output_dir")
        began, warn = time.time(), Terminal().warn
        self.ignore_keys_for_eval = ignore_keys_for_eval
        self._ready_model()
        job = prepare_script(self, warn)
        if resume_from_checkpoint:
            take_over(job, self, resume_from_checkpoint, warn)
        run = Run(job.config.run_location)
        before = Catalog(run).latest() if run.record() else None
        status = follow(job.config, prepared=job)
        if status.state != "finished":
            raise RunStoppedError(
                f"the run was {status.detail} at step {status.step} of {status.total_steps}; run the script "
                "again to go on"
            )
        return self._conclude(job, run, before.step if before else 0, time.time() - began)

    def load_checkpoint(self, checkpoint: str | int = "latest") -> Checkpoint:
        """Give the model the weights of `best`, `latest` or a step. The run may still be training."""
        chosen = Catalog(run := self.elastic_run).select(checkpoint)
        load_weights(self.model, run, chosen)
        return chosen

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if self.elastic_place is None and not has_index(dataloader.dataset):
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        wants_predictions = description == "Prediction" or self.compute_metrics is None
        with self._evaluating() as place:
            return evaluation_loop(
                self, place, dataloader, loss_only, ignore_keys, metric_key_prefix, wants_predictions
            )

    def create_accelerator_and_postprocess(self) -> None:
        """The script's own process only evaluates, on one device. The sharding is the workers'."""
        args = self.args
        if args.world_size > 1:
            raise ConfigError(
                f"the script was launched as {args.world_size} processes, but elastic.Trainer starts its own "
                "workers; run it with plain `python`, and give their number as "
                'elastic={"cluster.max_workers": N}'
            )
        if args.fsdp:
            raise refusal("fsdp")
        args.deepspeed_plugin = None
        args._n_gpu = min(args.n_gpu, 1)  # With more, Trainer would multiply each batch for DataParallel.
        unset_hf_deepspeed_config()
        super().create_accelerator_and_postprocess()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """It stays on the CPU until it is evaluated, so that the workers have the whole GPU."""

    def _ready_model(self) -> None:
        if self.model_init is not None:
            set_seed(self.args.seed)
            self.model = self.model_wrapped = self.callback_handler.model = self.call_model_init()
        # An earlier evaluation may have wrapped its `forward`, and moved it.
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        if any(one.is_cuda for one in self.model.parameters()):
            self.model.cpu()
            torch.cuda.empty_cache()
        for module in self.model.modules():
            # `from_pretrained` swaps in kernels from the Hub that suit this process's device, and no other.
            if isinstance(module, transformers.PreTrainedModel) and module.use_kernels:
                module.use_kernels = False
        has_tokens = isinstance(self.processing_class, PreTrainedTokenizerBase | ProcessorMixin)
        if has_tokens and hasattr(self.model, "config"):
            align_special_tokens(self.model, self.processing_class)

    def _conclude(self, job: ScriptJob, run: Run, first_step: int, seconds: float) -> TrainOutput:
        args, remembered = self.args, restore_state(self, job, run, Catalog(run).select("latest"))
        state, steps = self.state, self.state.global_step - first_step
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self._load_best_model()  # The best is still the one from before the run was taken over.
        else:
            wanted = (args.load_best_model_at_end and state.best_global_step) or "latest"
            load_weights(self.model, run, Catalog(run).select(wanted))
        metrics = {
            "train_runtime": round(seconds, 4),
            "train_samples_per_second": round(steps * job.config.train.global_batch / seconds, 3),
            "train_steps_per_second": round(steps / seconds, 3),
            "total_flos": state.total_flos,
            "train_loss": remembered.loss.value,
        }
        with heard_by(self.callback_handler, remembered.ended, others=True):
            self.log(metrics)
            self.control = self.callback_handler.on_train_end(args, state, self.control)
        metrics["total_flos"] = state.total_flos  # The callback that prints takes it out.
        return TrainOutput(state.global_step, remembered.loss.value, metrics)

    @contextmanager
    def _evaluating(self) -> Iterator[Place]:
        if self.elastic_place:
            yield self.elastic_place
            return
        args = self.args
        dtype = torch.float16 if args.fp16_full_eval else torch.bfloat16 if args.bf16_full_eval else None
        model = self.model.to(device=args.device, dtype=dtype).eval()

        def run(predict: Predict, inputs: Inputs, seed: int) -> Any:
            seed_generators(seed)
            with torch.no_grad(), self.accelerator.autocast():
                return predict(model, inputs)

        with keeping_generators():
            yield Place(run)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` in the same way. With `predict_with_generate` the workers generate."""

    def evaluation_loop(self, *arguments: Any, **named: Any) -> EvalLoopOutput:
        if self.elastic_place and self.elastic_place.is_sharded:
            self._gen_kwargs["synced_gpus"] = self.elastic_place.ranks.size > 1
        return super().evaluation_loop(*arguments, **named)
