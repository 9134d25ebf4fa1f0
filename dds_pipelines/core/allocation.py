"""Tunes memory management for short processes that work in batches."""

import gc
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def collect_garbage_seldom() -> None:
    """By default the collector walks all imported modules again and again."""
    gc.set_threshold(500_000)


def reuse_freed_memory() -> None:
    """By default glibc hands each batch's arrays back, and pays a fault per page for the next."""
    import ctypes

    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)
