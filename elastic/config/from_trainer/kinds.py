"""Which task a command trains, or that it is a kind of run that is not converted."""

import re
from pathlib import PurePosixPath

from elastic.config.files import read_text
from elastic.config.from_trainer.draft import Draft, Toolkit, is_on, words_of
from elastic.errors import ConfigError

TASKS = ("causal_lm", "sft", "mlm", "bert", "t5")

_PREFERENCES = "training on preferences or rewards"
_OTHER_KINDS = {
    # The kind: words in a script's name, and flags that only such a script has.
    _PREFERENCES: (
        "dpo kto orpo cpo simpo bco xpo nash ppo grpo gspo rloo rlhf reward rm prm",
        "beta rpo_alpha desirable_weight num_generations max_prompt_length max_completion_length "
        "reward_model_path reward_model_name_or_path reward_funcs center_rewards_coefficient rlhf_type",
    ),
    "distillation": ("distill distillation gkd kd", "teacher_model_name_or_path teacher_name lmbda"),
    "classification or tagging": (
        "glue xnli classification classifier classify ner swag",
        "task_name num_labels label_column_name text_column_names do_regression label_all_tokens",
    ),
    "extractive question answering": ("qa squad", "doc_stride version_2_with_negative n_best_size"),
    "sequence-to-sequence training": (
        "seq2seq summarization translation flant5",
        "source_lang target_lang summary_column source_prefix max_source_length max_target_length",
    ),
    "another language-model objective": ("plm fim", "plm_probability fim_rate"),
    "training on images or sound": (
        "image vision vlm llava clip video audio speech whisper mae mim",
        "vision_tower image_folder image_column audio_column_name",
    ),
}
_NOT_CAUSAL = re.compile(
    r"bert|electra|mpnet|xlm-r|(\b|_|um|m|by|code|long)t5|bart|pegasus|opus-mt|nllb|whisper"
)
_NOT_TRAINING = ("do_eval", "do_predict", "export_dir", "infer_backend")
_BY_HAND = "for task classify, seq2seq or dpo, write a config as docs/post-training.md shows"
_SAY_WHICH = f"if it trains one of {', '.join(TASKS)}, say which with --task"


def convert_task(draft: Draft, stated: str | None) -> None:
    if stated not in (None, *TASKS):
        raise ConfigError(f"--task is {stated}, but should be one of {', '.join(TASKS)}")
    _refuse_what_does_not_train(draft)
    has_stage = draft.toolkit is Toolkit.LLAMA_FACTORY or isinstance(draft.left.get("stage"), str)
    staged = _stage(draft) if has_stage else None
    task = stated or staged or _inferred(draft)
    draft.set("task.type", task)
    if task == "sft":
        _sft_options(draft)
    elif task == "mlm":
        draft.rename({"mlm_probability": "task.mask_probability"})
        if is_on(draft.take("line_by_line")):
            draft.set("task.packing", False)
        if draft.first("whole_word_mask", "whole_word_masking") or "wwm" in words_of(draft.script.stem):
            draft.set("task.whole_words", True)
    elif task == "t5":
        draft.rename(
            {"mlm_probability": "task.noise_density", "mean_noise_span_length": "task.mean_span_length"}
        )
    elif task == "bert":
        draft.rename({"mlm_probability": "task.mask_probability"})
    elif not draft.first("packing", "neat_packing") and draft.toolkit is Toolkit.TRL:
        draft.notes.append("causal_lm packs rows end to end, where TRL without --packing pads each one.")


def _refuse_what_does_not_train(draft: Draft) -> None:
    if {"base_model", "datasets"} <= draft.given or "axolotl" in draft.script.parts:
        raise ConfigError(
            "this is a config of axolotl, whose keys are not Trainer's; start from `elastic init`"
        )
    if {"model", "train_dataset"} <= draft.given:
        raise ConfigError("this is a config of LLaMA-Factory's v1, whose keys are not Trainer's")
    # Only these scripts wait for do_train. Saved TrainingArguments have it off even when they trained.
    waits = draft.toolkit is Toolkit.LLAMA_FACTORY or draft.script.stem in ("run_clm", "run_mlm")
    instead = [key for key in _NOT_TRAINING if key in draft.given]
    if waits and "do_train" not in draft.given and (instead or "do_train" in draft.left):
        raise ConfigError("this command does not train: do_train is off. Add --do_train if it should")


def _stage(draft: Draft) -> str:
    stage = str(draft.take("stage", "sft")).lower()
    if stage not in ("pt", "sft"):
        raise ConfigError(f"init converts the stages pt and sft, and not stage {stage}; {_BY_HAND}")
    return "causal_lm" if stage == "pt" else "sft"


def _inferred(draft: Draft) -> str:
    name = set(words_of(draft.script.stem))
    for words, where in [(name, draft.script.name), (set(words_of(draft.script.parent.name)), draft.script)]:
        _refuse_by_name(words, f"the script {where}")
        if name & {"clm", "mlm", "sft"}:
            break
    for kind, (_, flags) in _OTHER_KINDS.items():
        if found := sorted(draft.given.intersection(flags.split())):
            raise _other_kind(f"the flag {found[0]}", kind)
    if "mean_noise_span_length" in draft.given or ("t5" in name and name & {"mlm", "pretrain"}):
        return "t5"
    if "t5" in name:
        raise _other_kind(f"the script {draft.script.name}", "sequence-to-sequence training")
    if "mlm" in name or draft.first("mlm") or "mlm_probability" in draft.given:
        return "mlm"
    return "causal_lm" if "clm" in name else _assumed(draft, name)


def _assumed(draft: Draft, name: set[str]) -> str:
    model = str(draft.left.get("model_name_or_path") or draft.left.get("model_type") or "")
    if _NOT_CAUSAL.search(PurePosixPath(model).name.lower()):
        raise ConfigError(
            f"{model} does not look like a model that predicts the next token, and the command does not say "
            f"what it trains; {_SAY_WHICH}"
        )
    output = PurePosixPath(str(draft.left.get("output_dir", ""))).name
    if "sft" not in name and set(words_of(output)) & {*_OTHER_KINDS[_PREFERENCES][0].split()} - {"rm"}:
        raise _other_kind(f"output_dir {output}", _PREFERENCES)
    has_answers = draft.given & {"assistant_only_loss", "completion_only_loss"}
    has_text = draft.left.get("dataset_text_field") not in (None, "messages", "conversations")
    tunes = "sft" in name or draft.toolkit in (Toolkit.TRL, Toolkit.FASTCHAT)
    plain = name & {"pretrain", "pretraining", "pt"} or (has_text and not has_answers)
    task = "sft" if has_answers or (tunes and not plain) else "causal_lm"
    draft.notes.append(f"Trainer's arguments do not say what is trained; check that task.type is {task}.")
    return task


def _refuse_by_name(words: set[str], what: str) -> None:
    for kind, (names, _) in _OTHER_KINDS.items():
        if words.intersection(names.split()):
            raise _other_kind(what, kind)


def _other_kind(sign: str, kind: str) -> ConfigError:
    return ConfigError(f"{sign} points to {kind}, which init does not convert; {_BY_HAND}; or {_SAY_WHICH}")


def _sft_options(draft: Draft) -> None:
    if draft.first("packing", "neat_packing"):
        draft.set("task.packing", True)
    if draft.left.get("completion_only_loss") is False:
        draft.refuse("completion_only_loss", False, "sft puts no loss on prompts; set it to true")
    if not draft.first("assistant_only_loss", "completion_only_loss") and draft.toolkit is Toolkit.TRL:
        draft.notes.append(
            "sft puts the loss on the answers alone. On rows of messages, TRL does so only with "
            "--assistant_only_loss."
        )
    if draft.take("enable_thinking") is False:
        draft.set("task.template_options.enable_thinking", False)
    if path := draft.first("chat_template_path"):
        if str(path).endswith((".jinja", ".j2")):
            draft.set("task.chat_template", read_text(str(path)))
        else:
            draft.refuse("chat_template_path", path, "give the template as a .jinja file")
    elif "{%" in str(draft.left.get("chat_template")):
        draft.rename({"chat_template": "task.chat_template"})
    elif (template := draft.first("template")) or draft.toolkit is Toolkit.FASTCHAT:
        theirs = f"the template {template}" if template else "the script's own prompt"
        draft.notes.append(
            f"Rows go through the tokenizer's chat template, and not through {theirs}. `elastic check` shows "
            "one; task.chat_template changes it."
        )
