"""Fewer page faults in host memory. By default each pass gives its tensors back and faults them in again."""

import ctypes
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

LARGEST_KEPT = 2**25
"""Bytes. A larger block always goes back to the system when it is freed."""
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
_USERS_OWN = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_THRESHOLD_")
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_GLIBCS_OWN = 2**17


def huge_page_setting() -> dict[str, str]:
    """For tensors too large for glibc to keep. PyTorch reads it once, as it allocates its first tensor."""
    return {_HUGE_PAGES: os.environ.get(_HUGE_PAGES, "1")}


def keep_freed_memory() -> None:
    # The padding is a whole heap of a thread's arena, which keeps an emptied one from being unmapped.
    _tune({_M_TRIM_THRESHOLD: 2**31 - 1, _M_TOP_PAD: 2**26, _M_MMAP_THRESHOLD: LARGEST_KEPT})


@contextmanager
def returning_freed_memory(was_kept: bool) -> Iterator[None]:
    """For the end of an attempt. The next one's threads get other arenas, where what was kept is no use."""
    if was_kept:
        _tune({_M_TRIM_THRESHOLD: _GLIBCS_OWN, _M_TOP_PAD: _GLIBCS_OWN})
    yield
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _tune(sizes: Mapping[int, int]) -> None:
    if _is_glibc() and not any(name in os.environ for name in _USERS_OWN):
        for option, size in sizes.items():
            ctypes.CDLL(None).mallopt(option, size)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
