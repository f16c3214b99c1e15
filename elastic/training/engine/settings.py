"""The config that DeepSpeed is given."""

import copy
from typing import Any

from elastic.config.schema import RunConfig

_LARGEST_BUCKET = 50_000_000


def deepspeed_settings(config: RunConfig, parameters: int, hidden_size: int | None) -> dict[str, Any]:
    """DeepSpeed shards and reduces. The rate, the loss scale, clipping and the batch's size are ours."""
    precision, stage = config.train.precision, config.zero_stage
    zero = _zero_settings(config, parameters, hidden_size)
    settings: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": config.train.micro_batch,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "communication_data_type": config.deepspeed.get("communication_data_type") or "fp32",
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # It would wait for the GPU twice in each pass, and for the snapshot's stream with it.
        "timers": {"throughput": {"enabled": False}},
        # Otherwise stage 3 alone would keep some of a model's modules in fp32.
        "data_types": {"keep_in_fp32_modules": []},
    }
    if precision != "fp32":
        settings[precision] = {"enabled": True, **({"loss_scale": 1.0} if precision == "fp16" else {})}
    # Stage 0 cannot accumulate in another type, so there the sum is kept outside DeepSpeed.
    if stage > 0:
        settings["data_types"]["grad_accum_dtype"] = "fp32"
    # The norm is ours, and DeepSpeed lets its own be turned off in these cases only.
    offloads = (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
    if not offloads and (stage == 2 or (stage == 1 and precision != "bf16")):
        zero["compute_grad_norm"] = False
    # Despite its name, `reduce_scatter` all-reduces a copy of each bucket. Without it the bucket itself goes.
    if stage in (1, 2) and settings["communication_data_type"] == "fp32":
        zero.setdefault("reduce_scatter", not zero.get("use_multi_rank_bucket_allreduce", True))
    return settings


def _zero_settings(config: RunConfig, parameters: int, hidden_size: int | None) -> dict[str, Any]:
    given = copy.deepcopy(config.deepspeed.get("zero_optimization", {}))
    bucket = min(parameters + parameters % 2, _LARGEST_BUCKET)
    defaults: dict[str, Any] = {"stage": 0, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if config.zero_stage == 3:
        # Its own linear layer rounds otherwise than the model's does.
        defaults |= {"stage3_prefetch_bucket_size": bucket // 2, "memory_efficient_linear": False}
    automatic = {}
    if hidden_size:
        automatic = {
            "reduce_bucket_size": hidden_size**2,
            "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
            "stage3_param_persistence_threshold": 10 * hidden_size,
        }
    chosen = {key: automatic.get(key) if value == "auto" else value for key, value in given.items()}
    zero = defaults | {key: value for key, value in chosen.items() if value is not None}
    # The defaults are 5e8 elements, and a bucket is allocated whole however small the model is.
    for key in ("reduce_bucket_size", "allgather_bucket_size"):
        zero[key] = min(zero[key], parameters + parameters % 2)
    return zero
