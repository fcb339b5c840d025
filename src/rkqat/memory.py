"""Settings of the allocator and the garbage collector that save time."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
LARGEST_INT = 2**31 - 1


def keep_freed_memory() -> None:
    """glibc would hand it back to the kernel, and each layer's tensors would be mapped and zeroed
    afresh, which costs a CPU about as much as computing them."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, LARGEST_INT)


@contextmanager
def without_collecting() -> Iterator[None]:
    """For making millions of small objects without cycles, which Python would search over and
    over."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
