"""fp16's loss scale. It is ours, since DeepSpeed's differs from one ZeRO stage to the next."""

from collections.abc import Mapping

from elastic.config.schema import RunConfig


class LossScaler:
    """Takes the keys and defaults of DeepSpeed's `fp16` section. In other precisions the scale is 1."""

    def __init__(self, config: RunConfig) -> None:
        self.enabled = config.train.precision == "fp16"
        settings = config.deepspeed.get("fp16", {})
        fixed = settings.get("loss_scale", 0) if self.enabled else 1
        self._dynamic = not fixed
        self._window = settings.get("loss_scale_window", 1000)
        self._hysteresis = settings.get("hysteresis", 2)
        self._consecutive = settings.get("consecutive_hysteresis", False)
        self._floor = settings.get("min_loss_scale", 1)
        self.scale = float(fixed or 2 ** settings.get("initial_scale_power", 16))
        self._clean_steps = self._overflows = 0

    @property
    def can_shrink(self) -> bool:
        """Whether an overflow is the scale's own business, and so no sign of divergence."""
        return self._dynamic and self.scale > self._floor

    def observe(self, overflow: bool) -> None:
        if not self._dynamic:
            return
        if overflow:
            self._clean_steps, self._overflows = 0, self._overflows + 1
            if self._overflows >= self._hysteresis:
                self.scale = float(max(self.scale / 2, self._floor))
            return
        self._clean_steps += 1
        if self._consecutive:
            self._overflows = 0
        if self._clean_steps >= self._window:
            self.scale, self._clean_steps, self._overflows = self.scale * 2, 0, 0

    def state(self) -> dict[str, float]:
        if not self.enabled:
            return {}
        return {"loss_scale": self.scale, "clean_steps": self._clean_steps, "overflows": self._overflows}

    def restore(self, state: Mapping[str, float]) -> None:
        """A state that was saved in another precision has no scale, so that starts afresh."""
        if self._dynamic and "loss_scale" in state:
            self.scale = state["loss_scale"]
            self._clean_steps, self._overflows = int(state["clean_steps"]), int(state["overflows"])
