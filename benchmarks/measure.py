"""`measure.py FILE COMMAND...` runs a command and writes its time, memory and I/O to FILE as JSON.

It is a separate, small process because a child inherits its parent's peak memory.
"""

import json
import os
import sys
import time
from pathlib import Path


def get_read_mb() -> float | None:
    """Return the MB read by this process and its reaped children, page cache included. Linux only."""
    counters = Path("/proc/self/io")
    return int(counters.read_text().split()[1]) / 1e6 if counters.exists() else None


if __name__ == "__main__":
    output_path, *command = sys.argv[1:]
    started = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    measurements = {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
        "read_mb": get_read_mb(),
    }
    Path(output_path).write_text(json.dumps(measurements))
    sys.exit(os.waitstatus_to_exitcode(status))
