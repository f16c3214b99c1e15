"""A user's `ray.train` callbacks. One set serves all of a driver's attempts, as it would one `fit()`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ray.train import UserCallback

# `RunConfig(callbacks=...)` would send them to every worker, and make a callback's error look like Ray's.
from ray.train.v2._internal.callbacks.env_callback import _initialize_env_callbacks
from ray.train.v2._internal.callbacks.user_callback import UserCallbackHandler
from ray.train.v2.api.callback import RayTrainCallback

from elastic.errors import ConfigError, TrainingFailedError


def load_callbacks(given: Sequence[object]) -> list[Any]:
    """Those given, and those that Ray's variable `RAY_TRAIN_CALLBACKS` names."""
    for callback in given:
        if not isinstance(callback, RayTrainCallback):
            raise ConfigError(
                f"callbacks: {callback!r} is not an instance of ray.train.UserCallback, elastic.Callback or "
                "elastic.DriverCallback"
            )
    try:
        return [*given, *_initialize_env_callbacks()]
    except ValueError as error:
        raise ConfigError(f"RAY_TRAIN_CALLBACKS: {error}: {error.__cause__}") from None


def for_one_attempt(callbacks: Sequence[Any], run_context: Any) -> list[Any]:
    users = [one for one in callbacks if isinstance(one, UserCallback)]
    return [_Handler(users, run_context), *(one for one in callbacks if one not in users)]


class _Handler(UserCallbackHandler):
    _told_of_errors = False

    def after_report(self, training_report: Any, metrics: list[dict[str, Any]]) -> None:
        with _fatal():
            super().after_report(training_report, metrics)

    def after_worker_group_poll_status(self, status: Any) -> None:
        """Polls go on after the first error, and a callback should hear of a failed attempt once."""
        if status.errors and not self._told_of_errors:
            self._told_of_errors = True
            with _fatal():
                super().after_worker_group_poll_status(status)


@contextmanager
def _fatal() -> Iterator[None]:
    """As in Ray Train, a callback's exception ends the run."""
    try:
        yield
    except Exception as error:
        raise TrainingFailedError(f"a ray.train callback raised {type(error).__name__}: {error}") from error
