"""Next-token prediction on packed text, for any causal model of `transformers`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from elastic.data.chat.encoder import ChatEncoder, ChatSettings
from elastic.data.documents import Encoder, Sample, Samples
from elastic.data.encoders import LabelledTextEncoder, TextEncoder
from elastic.data.packing import Blocks
from elastic.data.spelling import SpecialSpellings
from elastic.data.store import TokenStore
from elastic.errors import ConfigError
from elastic.models import lora
from elastic.models.cross_entropy import IGNORED, scored_pass
from elastic.models.weights import load_whole
from elastic.tasks.adapted import Adapted
from elastic.tasks.base import Batch, Generation
from elastic.tasks.causality import sees_later_tokens
from elastic.tasks.generation import decoded, generate
from elastic.tasks.requirements import empty_model, position_limit

_PROBE_TOKENS = 16
_CONTINUED_TOKENS = 64
_REAL_POSITIONS = "real_positions"
_UNTESTED = "a miniature of the model would not run, so nothing has tested that it cannot see its own labels"
_NO_ROUTER_LOSS = (
    "model.config.output_router_logits asks for a load-balancing loss, but this model has no aux_loss "
    "weighted by router_aux_loss_coef; set it to false, or add the loss in a task of your own"
)


class LabelledBlocks(Blocks):
    """Blocks that have `labels` if their rows came with some."""

    def sample(self, index: int, rng: np.random.Generator | None = None) -> Sample:
        sample, mask = super().sample(index, rng), self.loss_mask(index)
        return sample if mask is None else sample | {"labels": np.where(mask, sample["input_ids"], IGNORED)}


class CausalLM(Adapted):
    peft_task_type = "CAUSAL_LM"

    def encoder(self) -> Encoder:
        data = self.config.data
        return LabelledTextEncoder(
            self.tokenizer, data.text_field, parse_special_tokens=data.parse_special_tokens
        )

    def earlier_encoders(self, began: date) -> Sequence[Encoder]:
        return [TextEncoder(self.tokenizer, self.config.data.text_field)]

    def describe(self, sample: Sample) -> dict[str, str]:
        show = SpecialSpellings(self.tokenizer).show
        return {
            name: show(sample[name].ravel().tolist()) for name in ("input_ids", "labels") if name in sample
        }

    def stop_tokens(self) -> list[int]:
        """Text whose special tokens are parsed has most likely been through the chat template already."""
        if not (self.config.data.parse_special_tokens and self.tokenizer.eos_token):
            return []
        return ChatEncoder(self.tokenizer, ChatSettings(self.config.data.seq_len)).stop_tokens()

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        return LabelledBlocks(store, self.config.data.seq_len, keep_tail=not training)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        # Padding is on the right, where no causal model looks, and is known by its place and not by its id.
        tokens = [torch.from_numpy(sample["input_ids"]) for sample in samples]
        labels = [torch.from_numpy(sample.get("labels", sample["input_ids"])) for sample in samples]
        batch = {
            "input_ids": pad_sequence(tokens, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }
        return self.mark_padding(batch, samples)

    def mark_padding(self, batch: Batch, samples: Sequence[Sample]) -> Batch:
        """A router's loss must leave padding out. An attention mask would tell it, but would undo packing."""
        lengths = torch.tensor([len(sample["input_ids"]) for sample in samples])
        is_real = torch.arange(batch["input_ids"].shape[1]) < lengths[:, None]
        if not self._outputs_routing or is_real.all():
            return batch
        return batch | {_REAL_POSITIONS: is_real.flatten().nonzero()[:, 0]}

    def shorten(self, sample: Sample) -> Sample:
        # A block's ready-made labels may all be -100, which would leave the probe no loss to compare.
        is_block = len(sample) == 1 or type(self).samples is CausalLM.samples
        return {"input_ids": sample["input_ids"][:_PROBE_TOKENS]} if is_block else sample

    def vet_model(self) -> list[str]:
        # A subclass with a loss of its own may mean its model to look ahead.
        return self.vet_causality() if type(self).losses is CausalLM.losses else []

    def vet_causality(self) -> list[str]:
        if self.model_config is None:
            return []
        if sees := sees_later_tokens(self):
            raise ConfigError(
                f"task {self.config.task.type} predicts each next token, but this "
                f"{self.model_config.model_type} model sees later tokens, and so its own labels; for an "
                "encoder set task.type: mlm, or make it causal in model.config (for BERT, is_decoder: true)"
            )
        return [_UNTESTED] if sees is None else []

    @property
    def depends_on_micro_batch(self) -> bool:
        return bool(self._router_weight)

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"tokens": int((batch["labels"][:, 1:] != IGNORED).sum()), **self.router_counts()}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        inputs = {name: values for name, values in batch.items() if name != _REAL_POSITIONS}
        with self.routing_real_tokens(model, batch):
            loss, output = scored_pass(model, **inputs)
        return {"tokens": loss, **self.router_losses(output)}

    def sample_generation(self, model: nn.Module, batch: Batch) -> Generation:
        """It answers the first prompt. Plain text has none, so its start is continued."""
        tokens, is_label = batch["input_ids"][0], (batch["labels"][0] != IGNORED).tolist()
        start = is_label.index(True) if True in is_label else 0
        stop = [*is_label, False].index(False, start)
        positions, length = position_limit(self.model_config), self.config.eval.max_new_tokens
        length = min(length, positions // 2) if positions else length
        if not start:
            start = max(1, min(stop // 2, _CONTINUED_TOKENS))
            stop = min(stop, start + length)
        prompt = tokens[None, :start][:, length - positions if positions else 0 :]
        settings = {"do_sample": False, "max_new_tokens": length, "pad_token_id": 0}
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
        written = generate(self, model, **inputs, **settings, eos_token_id=self._ends or None)
        parts = prompt[0], written[0, prompt.shape[1] :], tokens[start:stop]
        return Generation(*(decoded(self, part) for part in parts))

    @cached_property
    def _ends(self) -> list[int]:
        return sorted({self.tokenizer.eos_token_id, *self.stop_tokens()} - {None})

    def routing_real_tokens(self, model: nn.Module, batch: Batch) -> AbstractContextManager[None]:
        return _routing_only(batch.get(_REAL_POSITIONS), model)

    def router_counts(self) -> dict[str, int]:
        return {"router": 1} if self._router_weight else {}

    def router_losses(self, output: Any) -> dict[str, Tensor]:
        if not self._router_weight:
            return {}
        if getattr(output, "aux_loss", None) is None:
            raise ConfigError(_NO_ROUTER_LOSS)
        return {"router": self._router_weight * output.aux_loss}

    @cached_property
    def _outputs_routing(self) -> bool:
        text = self.model_config.get_text_config() if self.model_config is not None else None
        return bool(getattr(text, "output_router_logits", False))

    @cached_property
    def _router_weight(self) -> float:
        """Of the loss that balances a mixture of experts, if the model's config asks for one."""
        if not self._outputs_routing:
            return 0.0
        text = self.model_config.get_text_config()
        if getattr(text, "router_aux_loss_coef", None) is None:
            raise ConfigError(_NO_ROUTER_LOSS)
        return float(text.router_aux_loss_coef)

    @property
    def new_modules(self) -> list[str]:
        """A language model has no new head. What its files lack stays frozen, as in stored runs."""
        return []

    @property
    def default_variant(self) -> str:
        """A random base is nowhere else, so it is merged."""
        return "adapter" if self.config.model.name else "merged"

    def load_export(self, folder: Path) -> nn.Module:
        if lora.is_adapter(folder):
            return lora.load_adapter(
                folder, self.config.model, self.model_config.get_text_config().vocab_size
            )
        return load_whole(type(self.build_base()), folder)

    def build_base(self) -> nn.Module:
        if self.model_config is None:
            raise ConfigError("model.config needs a model_type, such as gpt2, llama or retnet")
        if self.config.data.seq_len < 2:
            raise ConfigError("data.seq_len must be at least 2, to have a next token to predict")
        return empty_model(self, AutoModelForCausalLM, "a causal language model")


@contextmanager
def _routing_only(positions: Tensor | None, model: Any) -> Iterator[None]:
    """Between the decoder and the load-balancing loss, drop the routers' logits at all other positions."""

    def select(_decoder: nn.Module, _inputs: Any, output: Any) -> None:
        logits = getattr(output, "router_logits", None) or ()
        # `scored_pass` first tries the model out on two tokens.
        if logits and output[0].shape[:2].numel() > len(positions):  # type: ignore[arg-type]
            output.router_logits = tuple(
                one if one is None else one.flatten(0, -2).index_select(0, positions) for one in logits
            )

    with nullcontext() if positions is None else model.get_decoder().register_forward_hook(select):
        yield
