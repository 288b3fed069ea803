"""Settings of the whole process that save time and change no result."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """For a program to call first, before it imports torch."""
    # torch's idle threads otherwise spin so long that two commands at once both run many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Without huge pages for tensors, a twelfth of a training step goes on page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        # Else each freed tile or feature map goes back to the system, and the next is faulted in afresh.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 100 << 20)


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """For a program: after a `SystemExit` in the block, end the process without destroying its objects.

    Those of torch's modules take over a second. Threads are still joined, and `atexit` handlers still run.
    """
    exit_code = None

    def exit_process() -> None:
        if isinstance(exit_code, int):
            with suppress(OSError, ValueError):  # which the interpreter then reports
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                os._exit(exit_code)

    atexit.register(exit_process)  # first, so that it runs last
    try:
        yield
    except SystemExit as exit_request:
        exit_code = exit_request.code or 0
        raise


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Large files, and importing torch, make a million lasting objects that Python would keep searching."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
