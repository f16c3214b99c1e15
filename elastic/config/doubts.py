"""Settings that are valid, and probably not what was meant. Each is a warning in `check` and in `train`."""

import math
from collections.abc import Iterator

from elastic.config.schema import RunConfig

_HIGHEST_RATE = {"adamw": 0.1, "adam": 0.1, "muon": 0.1, "rms_adamw": 1.0, "adafactor": 1.0}
"""The last two scale each update by the size of the tensor, so their rates are larger."""
_HIGHEST_RATE_OF_ANY = 50
_LOWEST_RATE = 1e-9
_MOST_EPOCHS = 10_000


def doubts(config: RunConfig, steps: int, steps_per_epoch: float) -> list[str]:
    return [*_optimizer(config), *_schedule(config, steps), *_others(config, steps, steps_per_epoch)]


def _optimizer(config: RunConfig) -> Iterator[str]:
    optimizer = config.optimizer
    lr, decay, (first, second) = optimizer.lr, optimizer.weight_decay, optimizer.betas
    rates = {"lr": lr, "muon.lr": optimizer.muon.lr}
    rates |= {f"groups.{number}.lr": group.lr for number, group in enumerate(optimizer.groups)}
    for key, rate in rates.items():
        if rate and rate > _HIGHEST_RATE.get(optimizer.type, _HIGHEST_RATE_OF_ANY):
            yield (
                f"optimizer.{key} is {rate:g}, at which {optimizer.type} will almost surely "
                f"diverge{_lost_minus(rate)}"
            )
    if lr < _LOWEST_RATE:
        yield f"optimizer.lr is {lr:g}, which is too small to change the weights; 1e-6 to 1e-3 is usual"
    if optimizer.eps > 0.01:
        yield (
            f"optimizer.eps is {optimizer.eps:g}, which is larger than most gradients, and so shrinks every "
            f"update{_lost_minus(optimizer.eps)}"
        )
    if decay > 10:
        yield f"optimizer.weight_decay is {decay:g}, where 0 to 0.1 is usual{_lost_minus(decay)}"
    if first > second and optimizer.type != "adafactor":
        yield f"optimizer.betas is [{first:g}, {second:g}], but the second is usually the larger"
    if 0 < optimizer.clip < 1e-8:
        yield f"optimizer.clip is {optimizer.clip:g}, which leaves almost no gradient; 0 turns clipping off"


def _lost_minus(value: float) -> str:
    """3e4 is a common slip for 3e-4."""
    digits, _, exponent = f"{value:e}".partition("e")
    return f"; did you mean {float(digits):g}e-{int(exponent)}?" if int(exponent) >= 2 else ""


def _schedule(config: RunConfig, steps: int) -> Iterator[str]:
    schedule, peak = config.schedule, config.optimizer.lr
    if isinstance(schedule.warmup, int) and schedule.warmup >= steps:
        yield (
            f"schedule.warmup is {schedule.warmup:,} steps, but the run has only {steps:,}, so the rate "
            "never reaches optimizer.lr; give fewer, or a ratio such as 0.05"
        )
    elif isinstance(schedule.decay, int) and schedule.decay > steps:
        yield (
            f"schedule.decay is {schedule.decay:,} steps, but the run has only {steps:,}, so the decay "
            "starts when the warm-up ends"
        )
    for key, rate in [("start_lr", schedule.start_lr), ("final_lr", schedule.final_lr or 0)]:
        if rate > peak:
            yield (
                f"schedule.{key} is {rate:g}, which is above the peak, optimizer.lr ({peak:g}); it is a "
                "rate, and not a share of the peak"
            )


def _others(config: RunConfig, steps: int, steps_per_epoch: float) -> Iterator[str]:
    if (epochs := steps / steps_per_epoch) > _MOST_EPOCHS:
        yield f"the run goes through its data {epochs:,.0f} times; check its length and train.global_batch"
    every, patience = config.eval.every, config.eval.patience
    evaluations = math.ceil(steps / (max(1, steps_per_epoch) if every == "epoch" else every))
    if patience and patience >= evaluations:
        yield (
            f"eval.patience is {patience:,}, but the run has only {evaluations:,} evaluation(s), so it "
            "cannot finish early; lower eval.every"
        )
    if ignored := config.deepspeed.get("ignored"):
        yield f"deepspeed: DeepSpeed has no key {', '.join(ignored)}, so it has no effect"
