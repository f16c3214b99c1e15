"""What becomes of an argument that nothing has carried over."""

import re

from elastic.config.from_trainer.draft import Draft, is_on

_NOT_NEEDED = re.compile(
    r"(logging|log|dataloader|ddp|hub|trackio|master|rdzv|main_process|fsdp|ray|swanlab)_.*|do_(train|eval)|"
    r"(local|node|machine)_rank|standalone|multi_gpu|use_(deepspeed|fsdp)|hostfile|num_machines|disable_tqdm|"
    r"overwrite_(output_dir|cache)|cache_dir|load_best_model_at_end|average_tokens_across_devices|"
    r"(no_)?remove_unused_columns|length_column_name|project|per_device_eval_batch_size|prediction_loss_only|"
    r"eval_(accumulation_steps|do_concat_batches|on_each_dataset)|save_(safetensors|on_each_node)|"
    r"skip_memory_metrics|include_(num_input_tokens_seen|.*tokens_per_second)|enable_jit_checkpoint|plot_loss|"
    r"preprocessing_(num_workers|batch_size)|dataset_num_proc|lazy_preprocess|(dataset_)?streaming|"
    r"low_cpu_mem_usage|[bf]+p?16_full_eval|(use_auth_|.*hub_)?token|use_fast_tokenizer|resize_vocab|"
    r"(gradient|activation)_checkpointing_kwargs|use_reentrant.*|zero3_(init_flag|save_16bit_model)|"
    r"deepspeed_multinode_launcher|pad_to_m(ax_length|ultiple_of)|ignore_data_skip|"
    # These only tune a feature that is refused when it is on.
    r"bnb_4bit_.*|use_bnb_nested_quant|quantization_(method|type)|double_quantization|"
    r"freeze_(vision_tower|multi_modal_projector|trainable_.*)"
)
_NEUTRAL: dict[str, list[object]] = {
    "train_sampling_strategy": ["random"],
    "metric_for_best_model": ["loss", "eval_loss"],
    "loss_type": ["nll", "chunked_nll"],
    "lora_task_type": ["CAUSAL_LM"],
    "truncation_mode": ["keep_start"],
    "padding_side": ["right"],
    "packing_strategy": ["bfd", "ffd"],
    "bits": [16, 32],
}
"""Values that ask for what happens here anyway."""

_CHANGES_THE_RUN = {
    r"(.*_)?resume(_.*)?": (
        "the run would start again; give the checkpoint as --resume_from_checkpoint, for `elastic import`"
    ),
    r"(.*_)?(q_?lora|load_in_.*|[48]bit|bits|quant.*|gptq|awq)(_.*)?": (
        "weights are never quantised, so the model would differ, and need more memory"
    ),
    r"(.*_)?(lora|dora|peft|adapters?|pissa|oft|loftq|ia3|(prompt|prefix)_tuning)(_.*)?|pre_seq_len": (
        "model.lora has no such setting, so other weights would train"
    ),
    r"(.*_)?(freeze|frozen|trainable|llama_pro|use_badam)(_.*)?": (
        "name the parameters that stay fixed in model.freeze"
    ),
    r"train_on_(prompt|inputs|source)|mask_history": "sft puts the loss on every answer, and on nothing else",
    r"loss_type|use_\w+_loss|rl": "no task here has that loss",
    r"default_system|tool_format|chat_template": "the prompt would differ; see task.chat_template",
    r"rope_scaling|shift_attn|mixture_of_depths": "it changes the model; see model.config",
    r"(train_)?from_scratch": "for random weights, write the model's config under model.config",
    r"new_special_tokens_config": "list the tokens in model.add_special_tokens",
}
_MUST_BE_KNOWN = ("stage", "finetuning_type", "train_type", "task_name")
_CHANGES_THE_RESULT = {
    r"max_(train_)?samples": "every row is trained on, and an epoch is longer; give a smaller file",
    r"label_smoothing(_factor)?": "the loss is plain cross-entropy, and is lower than Trainer's would be",
    r"(.*_)?neftune(_.*)?": "no noise is added to the embeddings",
}
_ADVICE = {
    "push_to_hub": "upload the folder that `elastic export` writes",
    "auto_find_batch_size": "the batch is fixed for a run; `elastic check` estimates the memory",
    "save_only_model": "checkpoints always hold what resuming needs; `elastic export` writes the model alone",
    "data_seed": "`seed` decides the order of the data too",
    "metric_for_best_model": "the best checkpoint has the lowest eval loss, unless eval.metric is set",
    "config_file": "it could not be read here; it may set the devices, the precision and ZeRO",
}
_UNFILLED = re.compile(r"\$[\w{(]|^`")


def take_unfilled(draft: Draft) -> None:
    """Set aside what depends on a shell variable that the script does not set."""
    for key, value in list(draft.left.items()):
        text = " ".join(map(str, value)) if isinstance(value, list) else value
        if not (isinstance(text, str) and _UNFILLED.search(text)) or _NOT_NEEDED.fullmatch(key):
            continue
        del draft.left[key]
        decides = key in _MUST_BE_KNOWN or _why_refused(key)
        (draft.refuse if decides else draft.skip)(key, value, "it uses a shell variable; fill it in")


def sort_leftovers(draft: Draft) -> list[str]:
    """Refuses or lists each argument that is left. Returns those that are simply not needed."""
    if isinstance(settings := draft.left.get("accelerator_config"), dict):
        usual = ("even_batches", "use_seedable_sampler")
        draft.left["accelerator_config"] = {k: v for k, v in settings.items() if v and k not in usual}
    not_needed = []
    for key, value in draft.left.items():
        if not is_on(value) or value in _NEUTRAL.get(key, []):
            continue
        if _NOT_NEEDED.fullmatch(key):
            not_needed.append(key)
        elif why := _why_refused(key):
            draft.refuse(key, value, why)
        elif effect := _first_match(_CHANGES_THE_RESULT, key):
            draft.drop(key, value, effect)
        elif key.startswith("$"):
            draft.skip(key, value, "the script does not set it, and it may hold any flags")
        else:
            draft.skip(key, value, _ADVICE.get(key))
    return not_needed


def _why_refused(key: str) -> str | None:
    return _first_match(_CHANGES_THE_RUN, key)


def _first_match(reasons: dict[str, str], key: str) -> str | None:
    name = key.lower().strip("${}[@*]")[:100]
    return next((why for pattern, why in reasons.items() if re.fullmatch(pattern, name)), None)
