"""Numbers as people read them."""

from collections.abc import Mapping


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def metrics(values: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {metric(value)}" for name, value in values.items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cost(seconds: float, steps: int) -> str:
    return f"{duration(seconds)}, {counted(steps, 'step')}"


def every(steps: int) -> str:
    return "after every step" if steps == 1 else f"every {steps:,} steps"
