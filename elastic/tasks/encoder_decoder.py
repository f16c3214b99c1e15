"""What the recipes of encoder-decoder models share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM

from elastic.data.documents import Sample
from elastic.models.weights import empty_parameters
from elastic.tasks.base import Batch, Task, piecewise
from elastic.tasks.padding import count_labels, pad_batch, summed_cross_entropy
from elastic.tasks.requirements import empty_model


class EncoderDecoder(Task):
    """A sample has the encoder's `input_ids`, and the `labels` that the decoder is to write."""

    peft_task_type = "SEQ_2_SEQ_LM"

    @property
    def has_own_head(self) -> bool:
        """The configs of T5's family always say that the head is tied to the embeddings."""
        # mT5's never is. For the others, this is the one trace that they keep of having been asked not to be.
        is_unscaled = not getattr(self.model_config, "scale_decoder_outputs", True)
        return is_unscaled or self.model_config.model_type == "mt5"

    def collate(self, samples: Sequence[Sample]) -> Batch:
        batch = pad_batch(samples, self.tokenizer.pad_token_id)
        if batch["attention_mask"].all():
            del batch["attention_mask"]
        return batch

    def build_model(self) -> nn.Module:
        model = empty_model(self, AutoModelForSeq2SeqLM, "an encoder-decoder model")
        if self.has_own_head:
            with empty_parameters():
                model.lm_head = nn.Linear(model.config.d_model, model.config.vocab_size, bias=False)
            # Without these, any later `tie_weights` would undo it.
            del model.all_tied_weights_keys["lm_head.weight"]
            model._tied_weights_keys = dict(model.all_tied_weights_keys)
        return model

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"tokens": count_labels(batch)}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {"tokens": summed_cross_entropy(self.logits(model, batch), batch["labels"])}

    def logits(self, model: Any, batch: Batch) -> Tensor:
        # A model that is given the labels shifts them itself, and also computes a loss that is of no use.
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        target = {"decoder_input_ids": shift(batch["labels"])} if shift else {"labels": batch["labels"]}
        mask = batch.get("attention_mask")
        return model(input_ids=batch["input_ids"], attention_mask=mask, use_cache=False, **target).logits

    @piecewise
    def export(self, model: Any, folder: Path, variant: str | None = None) -> None:
        super().export(model, folder, variant)
        if self.has_own_head:
            # As in the published v1.1 configs, so that every release of transformers reads it as untied.
            path = folder / "config.json"
            stated = json.loads(path.read_text()) | {"tie_word_embeddings": False}
            path.write_text(json.dumps(stated, indent=2, sort_keys=True) + "\n")
