"""The learning rate: a pure function of the config, the run's recorded amendments and the step."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from elastic.config.optimization import ScheduleConfig
from elastic.config.schema import RunConfig
from elastic.errors import ConfigError
from elastic.runs.events import Amendment

_T5_TIMESCALE = 10_000
_DEEPSPEED_COSINE_FLOOR = 1e-4
_SHORTEST_DEFAULT_REWARM = 10
_PEAK = "optimizer.lr"


class _Leg(NamedTuple):
    """After `at_step` the rate moves to `curve` over `rewarm` steps, and then follows it."""

    at_step: int
    rewarm: int
    curve: "_Curve"


class Schedule:
    """The rates of a run that began `steps` long. `config` may be that of any of its steps."""

    def __init__(self, config: RunConfig, steps: int, amendments: Sequence[Amendment] = ()) -> None:
        expected = config.schedule.expected_steps
        if expected not in (None, steps, *(one.steps for one in amendments)):
            raise ConfigError(
                f"schedule.expected_steps (deepspeed.scheduler.params.total_num_steps) is "
                f"{expected}, but train.epochs ({config.train.epochs}) comes to {steps} steps; "
                'make them agree, or set total_num_steps to "auto"'
            )
        values: dict[str, Any] = {}
        for one in reversed(amendments):
            values |= {key: change.before for key, change in one.changes.items()}
        self._legs = [_Leg(0, 0, _Curve(_shape(config, values), steps, steps))]
        self._peaks = [(0, values.get(_PEAK, config.optimizer.lr))]
        for one in amendments:
            values |= one.values
            if (curve := _Curve(_shape(config, values), one.steps, steps)) != self._legs[-1].curve:
                self._legs.append(_Leg(one.at_step, one.rewarm, curve))
            if _PEAK in one.changes:
                self._peaks.append((one.at_step, values[_PEAK]))

    @property
    def warmup(self) -> float:
        return self._legs[-1].curve.warmup

    def rate(self, step: int) -> float:
        """The rate of update `step`, counted from 1."""
        peak = next(peak for at_step, peak in reversed(self._peaks) if at_step < step)
        return _rate(step, self._legs, peak)

    def usual_rewarm(self, steps_left: int) -> int:
        usual = max(math.ceil(self.warmup), _SHORTEST_DEFAULT_REWARM, steps_left // 20)
        return min(usual, math.ceil(steps_left / 2))


def _shape(config: RunConfig, values: dict[str, Any]) -> ScheduleConfig:
    fields = {
        name: values[key] for name in ScheduleConfig.model_fields if (key := f"schedule.{name}") in values
    }
    return config.schedule.model_copy(update=fields | {"expected_steps": None})


def _rate(step: int, legs: Sequence[_Leg], peak: float) -> float:
    """A new peak scales both ends of a re-warm, so it too acts from the next step."""
    while step <= legs[-1].at_step:
        legs = legs[:-1]
    at_step, rewarm, curve = legs[-1]
    if step >= at_step + rewarm or at_step == 0:
        return curve.after(step - 1, peak)
    start, end = _rate(at_step, legs[:-1], peak), curve.after(at_step + rewarm - 1, peak)
    return _between(start, end, (step - at_step) / rewarm)


class _Curve(NamedTuple):
    """The schedule of a run that was always `total` long."""

    shape: ScheduleConfig
    total: int
    first_total: int
    """A warm-up that is a ratio is of this, so a new length does not move it."""

    @property
    def warmup(self) -> float:
        warmup = _in_steps(self.shape.warmup, self.first_total)
        if self.shape.type == "warmup_linear_decay_exp":
            return float(warmup)
        return max(math.ceil(warmup), 2 if self._is_deepspeeds else 0)

    def after(self, done: int, peak: float) -> float:
        """The rate after `done` updates."""
        shape, total, warmup, floor = self.shape, self.total, self.warmup, self._floor(peak)
        if done < warmup:
            is_log = (shape.warmup_shape or ("log" if self._is_deepspeeds else "linear")) == "log"
            risen = math.log(done + 1) / math.log(warmup) if is_log and warmup > 1 else done / warmup
            return _between(shape.start_lr, peak, min(risen, 1.0))
        span = max(1, total - warmup)
        match shape.type:
            case "constant" | "WarmupLR":
                return peak
            case "linear" | "WarmupDecayLR":
                return _between(floor, peak, max(0.0, (total - done) / span))
            case "cosine" | "WarmupCosineLR":
                # DeepSpeed's cosine runs one step ahead.
                progress = (done - warmup + (shape.type == "WarmupCosineLR")) / span
                return _between(floor, peak, (1 + math.cos(math.pi * min(progress, 1.0))) / 2)
            case "warmup_linear_decay_exp":
                # The recipe's rate is constant when it has no warm-up.
                return peak * shape.decay_rate ** ((done - warmup) / shape.decay_steps) if warmup else peak
            case "wsd" | "inverse_sqrt":
                closes_at = max(warmup, total - math.floor(_in_steps(shape.decay, total)))
                held = peak
                if shape.type == "inverse_sqrt":
                    timescale = warmup or _T5_TIMESCALE
                    held *= math.sqrt(timescale / max(timescale, min(done, closes_at)))
                if done <= closes_at:
                    return held
                return _between(floor, held, max(0.0, (total - done) / max(1, total - closes_at)))

    @property
    def _is_deepspeeds(self) -> bool:
        return self.shape.type.startswith("Warmup")

    def _floor(self, peak: float) -> float:
        shape = self.shape
        if shape.final_lr is not None:
            return shape.final_lr
        deepspeed = {"WarmupDecayLR": shape.start_lr, "WarmupCosineLR": _DEEPSPEED_COSINE_FLOOR * peak}
        return deepspeed.get(shape.type, 0.0)


def _in_steps(span: int | float, total: int) -> Fraction:
    # In floating point, a tenth of 30 steps would round up to 4.
    return Fraction(span) if isinstance(span, int) else Fraction(str(span)) * total


def _between(start: float, end: float, part: float) -> float:
    return end if part == 1 else start + (end - start) * part
