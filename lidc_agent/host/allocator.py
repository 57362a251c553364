"""Tunes glibc's allocator for a process that moves data."""

import ctypes
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
KEPT_FREE_BYTES, LARGEST_REUSED_BYTES = 8 * 2**20, 2 * 2**20


def reuse_buffers() -> None:
    """Keep a few freed buffers for reuse.

    Every piece of a transfer passes through several short-lived buffers. By default glibc gives those back to the
    kernel, and the page faults for the next piece then cost more than encrypting it.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):  # Another C library may have no mallopt.
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_TRIM_THRESHOLD, KEPT_FREE_BYTES)
            mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED_BYTES)
