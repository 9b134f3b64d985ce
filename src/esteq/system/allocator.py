"""Let glibc reuse a block's temporary arrays.

It returns freed memory to the kernel and faults it in afresh, which can triple the time of a pass, until it
has once freed an array larger than a block's. Dask starts its workers with MALLOC_TRIM_THRESHOLD_ set, under
which it never learns, so there the thresholds are set by hand while a pass runs.
"""

from __future__ import annotations

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_TRIM, _MMAP = -1, -3  # mallopt's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
_LARGEST = 2**25  # bytes; glibc's own limit for an array that is kept on the heap
_DEFAULT = 2**17


def raise_thresholds() -> None:
    """Free one large array. It is never touched, so it takes no memory."""
    np.empty(_LARGEST // 2, np.uint8)


class _Allocator:
    """The setting is the process's, so its users are counted, and the last one puts it back."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def reusing(self) -> Iterator[None]:
        trim, mmap = (os.environ.get(f"MALLOC_{name}_THRESHOLD_", "") for name in ("TRIM", "MMAP"))
        if not trim.isdigit() or mmap or platform.libc_ver()[0] != "glibc":
            yield
            return
        libc = ctypes.CDLL(None)
        with self._lock:
            self._users += 1
            libc.mallopt(_MMAP, _LARGEST)
            libc.mallopt(_TRIM, 2 * _LARGEST)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    libc.mallopt(_MMAP, _DEFAULT)
                    libc.mallopt(_TRIM, int(trim))


reusing_memory = _Allocator().reusing
