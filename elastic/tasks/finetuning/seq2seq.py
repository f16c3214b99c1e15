"""A source and its target, such as a text and its summary or translation, on `AutoModelForSeq2SeqLM`."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from elastic.config.schema import RunConfig
from elastic.config.section import Section
from elastic.data.chat.values import BrokenRowError, as_object, parsed
from elastic.data.documents import Document, Encoder, Row, Sample, Samples
from elastic.data.framing import FramedText
from elastic.data.rows import RowEncoder, Rows, text_in
from elastic.data.store import TokenStore
from elastic.errors import ConfigError
from elastic.models.cross_entropy import IGNORED
from elastic.tasks.base import Batch, Generation
from elastic.tasks.encoder_decoder import EncoderDecoder
from elastic.tasks.finetuning import metrics
from elastic.tasks.generation import decoded, generate
from elastic.tasks.padding import pad_batch
from elastic.tasks.requirements import position_limit

_PAIRS = (
    ("source", "target"),
    ("src", "tgt"),
    ("input", "output"),
    ("input", "target"),
    ("inputs", "targets"),
    ("input_text", "target_text"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("article", "highlights"),
    ("article", "abstract"),
    *((source, "summary") for source in ("document", "article", "dialogue")),
)
_LEADING = ("instruction", "context")
_PROBE_TOKENS = 16


class Seq2SeqOptions(Section):
    prefix: str = ""
    """Text to put before each source, such as `"summarize: "`."""
    max_target_len: PositiveInt | None = Field(None, gt=1)
    """The most tokens of a target, and of a generated answer. The default is `data.seq_len`."""
    source_lang: str | None = None
    """The source's key in a `translation` column, or its own column. A multilingual tokenizer is given it."""
    target_lang: str | None = None
    """The same for the target."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each label's probability to spread over the vocabulary."""
    generate: bool = False
    """Generate an answer to every eval sample, for `exact_match`, `rouge1`, `rouge2`, `rougeL` and `chrf`."""
    num_beams: PositiveInt = 1
    """Beams to generate with."""


class Seq2SeqEncoder(RowEncoder):
    reads_json = True
    optional_fields = _LEADING

    def __init__(self, task: "Seq2Seq") -> None:
        data, options = task.config.data, task.options
        self._options, self._end = options, task.tokenizer.eos_token_id
        self._lengths = data.seq_len, task.target_len
        self._frames = [FramedText(task.tokenizer, one, data.parse_special_tokens) for one in self._lengths]
        self._languages = options.source_lang, options.target_lang
        # Files say `de` where a tokenizer says `de_DE`.
        own = (
            [self._languages, [one.partition("_")[0] for one in self._languages]]
            if all(self._languages)
            else []
        )
        by_text = [(data.text_field, target) for target in ("target", "summary")]
        self._pairs = [*own, *_PAIRS, *by_text] if data.text_field == "text" else by_text
        self.fields = [*self._pairs, ["translation"]]

    @property
    def settings(self) -> Mapping[str, Any]:
        side = self._frames[0].tokenizer.truncation_side
        options = self._options.model_dump(include={"prefix", "source_lang", "target_lang"})
        return {"encoder": "seq2seq", "lengths": self._lengths, "side": side, **options}

    def encode_row(self, row: Row) -> Document:
        texts = self._translations(row["translation"]) if "translation" in row else row
        names = next(pair for pair in self._pairs if texts.keys() >= set(pair))
        leading = [text_in(row, name) for name in _LEADING if str(row.get(name, "")).strip()]
        if texts[names[0]] or not leading:
            leading.append(text_in(texts, names[0]))
        source = self._frames[0](self._options.prefix + "\n\n".join(leading))
        target = self._frames[1](text_in(texts, names[1]), is_target=True)
        labels, is_cut = target.ids, target.is_cut
        if self._end not in labels[-2:]:  # Not every tokenizer adds it, and the model must learn to stop.
            is_cut |= len(labels) == self._lengths[1]
            labels = np.append(labels[: self._lengths[1] - 1], self._end)
        lost = ["the source runs past data.seq_len"] * source.is_cut
        lost += ["the target runs past task.max_target_len"] * is_cut
        warnings = source.warnings or target.warnings
        return Document.of_parts([source.ids, labels], cut=", and ".join(lost) or None, warnings=warnings)

    def _translations(self, value: object) -> Row:
        texts = as_object(parsed(value or {}, 'field "translation"'), 'field "translation"')
        if not all(self._languages):
            raise BrokenRowError(f"it has {', '.join(texts)}; set task.source_lang and task.target_lang")
        keys = [one if one in texts else one.partition("_")[0] for one in self._languages]
        if len(texts) > 1 and texts.keys().isdisjoint(keys):
            raise BrokenRowError(f"it has {', '.join(texts)}; correct task.source_lang and task.target_lang")
        return dict(zip(self._pairs[0], map(texts.get, keys), strict=True))


class Seq2Seq(EncoderDecoder):
    Options = Seq2SeqOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        languages = {"src_lang": self.options.source_lang, "tgt_lang": self.options.target_lang}
        if hasattr(self.tokenizer, "tgt_lang") and not all(languages.values()):
            raise ConfigError(
                "this tokenizer marks each text's language; set task.source_lang and task.target_lang"
            )
        for role, code in languages.items() if hasattr(self.tokenizer, "tgt_lang") else ():
            if self.tokenizer.get_vocab().keys().isdisjoint((code, f"__{code}__")):
                raise ConfigError(
                    f"the tokenizer has no language {code}; correct task.source_lang or task.target_lang"
                )
            setattr(self.tokenizer, role, code)

    @classmethod
    def resolve_model_config(
        cls, config: RunConfig, tokenizer: PreTrainedTokenizerBase
    ) -> PreTrainedConfig | None:
        resolved = super().resolve_model_config(config, tokenizer)
        if resolved is not None and getattr(resolved, "decoder_start_token_id", None) is None:
            resolved.decoder_start_token_id = tokenizer.pad_token_id
        return resolved

    @property
    def target_len(self) -> int:
        return self.options.max_target_len or self.config.data.seq_len

    def encoder(self) -> Encoder:
        return Seq2SeqEncoder(self)

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        return Rows(store, lambda document: dict(zip(("input_ids", "labels"), document.parts(), strict=True)))

    def collate(self, samples: Sequence[Sample]) -> Batch:
        if not self.config.train.compile:
            return super().collate(samples)
        return pad_batch(samples, self.tokenizer.pad_token_id, self.config, sequences=["labels"])

    def shorten(self, sample: Sample) -> Sample:
        # mBART moves the last label, which it takes for the language, to the front. Any token will do here.
        return {name: values[:_PROBE_TOKENS] for name, values in sample.items()}

    def build_model(self) -> nn.Module:
        if self.tokenizer.eos_token_id is None or self.tokenizer.pad_token_id is None:
            raise ConfigError("seq2seq needs end-of-text and padding tokens; name them in model.token_roles")
        if self.target_len > (positions := position_limit(self.model_config) or math.inf):
            raise ConfigError(
                f"task.max_target_len is {self.target_len}, but the model has {positions} positions"
            )
        return super().build_model()

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits, labels = self.logits(model, batch), batch["labels"]
        flat, smoothing = logits.flatten(0, 1).float(), self.options.label_smoothing
        return {
            "tokens": functional.cross_entropy(
                flat, labels.flatten(), reduction="sum", label_smoothing=smoothing
            )
        }

    def eval_step(self, model: nn.Module, batch: Batch) -> tuple[dict[str, Tensor], Any]:
        losses, returned = self.losses_and_output(model, batch)
        logits, labels = returned.logits, batch["labels"]
        output: dict[str, Any] = {
            "right": (logits.argmax(-1) == labels).sum(),
            "tokens": (labels != IGNORED).sum(),
        }
        if self.options.generate:
            pairs = list(zip(self._answers(model, batch, self.target_len), self._texts(labels), strict=True))
            output["scores"] = [metrics.text_scores(*pair) for pair in pairs]
            output["chrf"] = sum(metrics.chrf_counts(*pair) for pair in pairs)
        return losses, output

    def metrics(self, outputs: Sequence[Any]) -> Mapping[str, float]:
        right, tokens = (sum(int(one[key]) for one in outputs) for key in ("right", "tokens"))
        if not self.options.generate:
            return {"token_accuracy": right / tokens}
        scores = [sample for one in outputs for sample in one["scores"]]
        means = {name: math.fsum(one[name] for one in scores) / len(scores) for name in scores[0]}
        return {
            "token_accuracy": right / tokens,
            **means,
            "chrf": metrics.chrf(np.sum([one["chrf"] for one in outputs], 0)),
        }

    def metric_names(self) -> Collection[str] | None:
        if type(self).metrics is not Seq2Seq.metrics:
            return None
        return ["token_accuracy", *([*metrics.text_scores("", ""), "chrf"] if self.options.generate else [])]

    def sample_generation(self, model: nn.Module, batch: Batch) -> Generation:
        (answer,) = self._answers(model, batch, min(self.config.eval.max_new_tokens, self.target_len))
        return Generation(self._texts(batch["input_ids"])[0], answer, self._texts(batch["labels"])[0])

    def generation_settings(self) -> dict[str, Any]:
        """Where a target begins with its language's token, that is how the model is told which to write."""
        if not hasattr(self.tokenizer, "tgt_lang"):
            return {}
        first = self.tokenizer(text_target="a")["input_ids"][0]
        is_language = self.options.target_lang in self.tokenizer.convert_ids_to_tokens(first)
        if is_language:
            return {"forced_bos_token_id": first}
        return {"decoder_start_token_id": self.tokenizer.convert_tokens_to_ids(self.options.target_lang)}

    def _answers(self, model: nn.Module, batch: Batch, length: int) -> list[str]:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask") if name in batch}
        search = {"do_sample": False, "num_beams": self.options.num_beams, "max_new_tokens": length}
        return self._texts(generate(self, model, **inputs, **search, **self.generation_settings()))

    def _texts(self, rows: Tensor) -> list[str]:
        return [decoded(self, row, skip_special_tokens=True).strip() for row in rows]
