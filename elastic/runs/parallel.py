"""Work on other threads: many requests to storage at once, or one job in the background."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class _Delegated(threading.local):
    cpu_seconds = 0.0


_delegated = _Delegated()


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """The results in order. After a failure nothing more is begun, so an outage is waited out only once."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    failures: list[BaseException] = []
    costs: list[float] = []

    def call(item: T) -> R | None:
        began = cpu_seconds()
        try:
            return None if failures else function(item)
        except BaseException as error:
            failures.append(error)
            return None
        finally:
            costs.append(cpu_seconds() - began)

    with ThreadPoolExecutor(threads, "elastic-storage") as pool:
        results = list(pool.map(call, items))
    _delegated.cpu_seconds += sum(costs)
    if failures:
        raise failures[0]
    return results  # type: ignore[return-value]


def in_background(work: Callable[[], R], name: str) -> Future[R]:
    """On a daemon thread, so that a worker whose peer died can exit without waiting on a collective."""
    future: Future[R] = Future()
    threading.Thread(target=fulfil, args=(future, work), name=name, daemon=True).start()
    return future


def fulfil(future: Future[R], work: Callable[[], R]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def cpu_seconds() -> float:
    """The CPU time of this thread, and of all that it has had done `in_parallel`."""
    return time.thread_time() + _delegated.cpu_seconds
