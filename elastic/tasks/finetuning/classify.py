"""Classification and regression of a text or a pair, on `AutoModelForSequenceClassification`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import field_validator, model_validator
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedTokenizerBase

from elastic.config.data import DataConfig
from elastic.config.schema import RunConfig
from elastic.config.section import Section
from elastic.config.validation import validate_section
from elastic.data.chat.values import as_text
from elastic.data.documents import Document, Encoder, Row, Sample, Samples
from elastic.data.framing import FramedText
from elastic.data.rows import RowEncoder, Rows, text_in
from elastic.data.store import TokenStore
from elastic.errors import ConfigError, DataError
from elastic.models.pretrained import pretrained_weights
from elastic.tasks.base import Batch, Task
from elastic.tasks.finetuning import metrics
from elastic.tasks.finetuning.labels import LABEL_FIELDS, Labels, Problem, Survey, label_in, name_of
from elastic.tasks.padding import pad_batch
from elastic.tasks.requirements import empty_model

_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
_PROBLEM_TYPES: dict[Problem, str] = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
_PROBLEMS = {theirs: ours for ours, theirs in _PROBLEM_TYPES.items()}
_LOSSES: dict[Problem, Callable[..., Tensor]] = {
    "single_label": functional.cross_entropy,
    "multi_label": functional.binary_cross_entropy_with_logits,
    "regression": functional.mse_loss,
}
_SET_BY_THE_TASK = ("num_labels", "id2label", "label2id", "problem_type")


class ClassifyOptions(Section):
    problem: Problem | None = None
    """By default, labels with fractions mean `regression`, and lists mean `multi_label`."""
    labels: list[str] | None = None
    """The classes' names, in the order of the model's outputs. By default they are found in `data.train`."""
    label_columns: list[str] | None = None
    """For files with a column for each label, or for each amount to predict: those columns."""
    multi_hot: bool | None = None
    """Whether a row's list has a 0 or 1 for each label, or names the labels that apply. By default its form
    tells, except where there are only two labels."""

    @field_validator("labels", mode="before")
    @classmethod
    def _are_names(cls, labels: object) -> object:
        """YAML reads 1 and true as other things than text."""
        if not isinstance(labels, list):
            return labels
        return [name_of(one) if isinstance(one, int | float) else one for one in labels]

    @model_validator(mode="after")
    def _is_consistent(self) -> "ClassifyOptions":
        if self.label_columns and (self.labels or self.problem == "single_label" or self.multi_hot is False):
            raise ValueError(
                "task.label_columns names the labels itself, and gives a value for each; leave out "
                "task.labels and task.multi_hot, and for one column of classes use data.columns"
            )
        names = [*map(name_of, self.labels or self.label_columns or ())]
        if twice := [name for name in names if names.count(name) > 1] if len(set(names)) < len(names) else []:
            raise ValueError(f"label {twice[0]} is listed twice")
        return self


class _LabelledRows(RowEncoder):
    """Only the columns, which is enough to look at the labels before the model is known."""

    reads_json = True

    def __init__(self, data: DataConfig, options: ClassifyOptions) -> None:
        self.reads_class_names = options.problem != "regression" and not options.label_columns
        self.label_columns = options.label_columns or []
        self.texts: list[tuple[str, ...]] = [(data.text_field, "text_pair"), (data.text_field,)]
        if data.text_field == "text":
            self.texts[1:1] = _PAIRS
            self.texts += [("sentence",), ("title", "content"), ("content",)]
        labels = [self.label_columns] if self.label_columns else [[name] for name in LABEL_FIELDS]
        self.fields = [[*texts, *label] for label in labels for texts in self.texts]

    def encode_row(self, row: Row) -> Document:
        raise TypeError("it has no tokenizer")


class ClassifyEncoder(_LabelledRows):
    def __init__(self, task: "Classify") -> None:
        data = self._data = task.config.data
        super().__init__(data, task.options)
        self._labels = task.labels
        self._frame = FramedText(task.tokenizer, data.seq_len, data.parse_special_tokens)

    @property
    def settings(self) -> Mapping[str, Any]:
        side = self._frame.tokenizer.truncation_side
        return {"encoder": "classify", "length": self._data.seq_len, "side": side, **asdict(self._labels)}

    def encode_row(self, row: Row) -> Document:
        first, *second = next(texts for texts in self.texts if row.keys() >= set(texts))
        target = self._labels.target(label_in(row, self.label_columns))
        pair = as_text(row[second[0]], f'field "{second[0]}"') if second else ""
        framed = self._frame(text_in(row, first), pair or None)
        segments = (
            {} if framed.segments is None or not framed.segments.any() else {"segments": framed.segments}
        )
        cut = "the text runs past data.seq_len" if framed.is_cut else None
        return Document(framed.ids, cut=cut, warnings=framed.warnings, fields={"label": target, **segments})


class Classify(Task):
    Options = ClassifyOptions
    peft_task_type = "SEQ_CLS"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.tokenizer.pad_token is None and self.model_config is not None:
            self.tokenizer.pad_token_id = self._pad_id  # So that the export can classify a batch.

    @classmethod
    def resolve_model_config(
        cls, config: RunConfig, tokenizer: PreTrainedTokenizerBase
    ) -> PreTrainedConfig | None:
        """The labels go into the model's config, so they are found once and stay with the run."""
        if given := [key for key in _SET_BY_THE_TASK if key in config.model.config]:
            raise ConfigError(
                f"model.config.{given[0]} is set by task classify; give task.labels or task.problem"
            )
        if (resolved := super().resolve_model_config(config, tokenizer)) is None:
            return None
        options = validate_section(cls.Options, config.task.options, "task")
        problem, names = _find_labels(config.data, options, resolved)
        resolved.problem_type = _PROBLEM_TYPES[problem]
        resolved.id2label = dict(enumerate(names))
        resolved.label2id = {name: index for index, name in enumerate(names)}
        # A decoder reads its answer at the last token that is not padding, so it must know which that is.
        text = resolved.get_text_config()
        pads = (tokenizer.pad_token_id, getattr(text, "pad_token_id", None), tokenizer.eos_token_id)
        text.pad_token_id = next((pad for pad in pads if pad is not None and pad >= 0), None)
        if text.pad_token_id is None:
            raise ConfigError("task classify needs a token to pad with; name one in model.token_roles.pad")
        return resolved

    @cached_property
    def labels(self) -> Labels:
        names = tuple(name for _, name in sorted(self.model_config.id2label.items()))
        multi_hot = True if self.options.label_columns else self.options.multi_hot
        return Labels(_PROBLEMS[self.model_config.problem_type], names, multi_hot)

    @property
    def _pad_id(self) -> int:
        return self.model_config.get_text_config().pad_token_id

    def encoder(self) -> Encoder:
        return ClassifyEncoder(self)

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        return Rows(store, self._sample)

    def _sample(self, document: Document) -> Sample:
        sample = {"input_ids": document.tokens, "label": document.fields["label"]}
        if "token_type_ids" in self.tokenizer.model_input_names:
            segments = document.fields.get("segments", np.zeros(len(document.tokens)))
            sample["token_type_ids"] = segments.astype(np.int64)
        return sample

    def collate(self, samples: Sequence[Sample]) -> Batch:
        inputs = [{name: values for name, values in one.items() if name != "label"} for one in samples]
        labels = torch.from_numpy(np.stack([one["label"] for one in samples]))
        return pad_batch(inputs, self._pad_id, self.config) | {"label": labels}

    def describe(self, sample: Sample) -> dict[str, str]:
        label, names = sample["label"], self.labels.names
        if self.labels.problem == "single_label":
            shown = names[int(label)]
        else:
            values = zip(names, label.tolist(), strict=True)
            is_regression = self.labels.problem == "regression"
            shown = ", ".join(f"{name}: {value:g}" for name, value in values if value or is_regression)
        return super().describe(sample) | {"label": shown}

    def build_model(self) -> nn.Module:
        model = empty_model(self, AutoModelForSequenceClassification, "a model that can classify a text")
        if (seq_len := self.config.data.seq_len) < (
            least := self.tokenizer.num_special_tokens_to_add(True) + 2
        ):
            raise ConfigError(f"data.seq_len is {seq_len}, but task classify needs at least {least}")
        return model

    def pretrained_weights(self, model: nn.Module) -> Mapping[str, Tensor]:
        source = self.config.model
        return pretrained_weights(model, source, may_resize_head=True) if source.name else {}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"labels": batch["label"].numel()}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits = model(**{name: values for name, values in batch.items() if name != "label"}).logits
        return {"labels": _LOSSES[self.labels.problem](logits.float(), batch["label"], reduction="sum")}

    def eval_step(self, model: nn.Module, batch: Batch) -> tuple[dict[str, Tensor], Any]:
        losses, output = self.losses_and_output(model, batch)
        logits, label = output.logits.float(), batch["label"]
        if self.labels.problem == "multi_label":
            return losses, (logits > 0, label >= 0.5)
        return losses, (logits.argmax(-1) if self.labels.problem == "single_label" else logits, label)

    def metrics(self, outputs: Sequence[Any]) -> Mapping[str, float]:
        predicted, labels = (torch.cat(column).numpy() for column in zip(*outputs, strict=True))
        if self.labels.problem == "single_label":
            return metrics.class_metrics(predicted, labels, len(self.labels.names))
        if self.labels.problem == "multi_label":
            return metrics.multi_label_metrics(predicted, labels)
        return metrics.regression_metrics(predicted.astype(float), labels.astype(float))

    def metric_names(self) -> Collection[str] | None:
        if type(self).metrics is not Classify.metrics:
            return None
        shape = (1,) if self.labels.problem == "single_label" else (1, len(self.labels.names))
        nothing = torch.zeros(shape, dtype=torch.int64)
        return [*self.metrics([(nothing, nothing)])]


def _find_labels(
    data: DataConfig, options: ClassifyOptions, model: PreTrainedConfig
) -> tuple[Problem, Sequence[str]]:
    if options.label_columns:
        return options.problem or "multi_label", options.label_columns
    if options.labels and options.problem:
        problem, names = options.problem, options.labels
    else:
        survey = Survey.of(data, _LabelledRows(data, options), rows_needed=1 if options.labels else None)
        problem = options.problem or survey.problem()
        if options.labels and problem == "regression":
            raise ConfigError("task.labels is given, but the labels have fractions; set task.problem")
        names = options.labels or [*survey.names(problem, options.multi_hot)]
        # A model that was trained on these very classes keeps its order, and so what its head has learned.
        known = [name for _, name in sorted((model.id2label or {}).items())]
        if not options.labels and sorted(map(str.casefold, known)) == sorted(map(str.casefold, names)):
            names.sort(key=lambda name: [one.casefold() for one in known].index(name.casefold()))
    if len(names) < (2 if problem == "single_label" else 1):
        raise DataError(
            f"there is nothing to tell apart: the labels are {names}; list them all in task.labels"
        )
    return problem, names
