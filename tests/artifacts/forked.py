"""Commands in subprocesses, with a fault injected at an exact point.

A point is a list of patterns, which the command's file operations match in order. Operations have the form
`open PATH` (for writing), `mkdir PATH` or `rename NEW_PATH`, and the fault is injected just before the last.
Processes are forked from one that has imported everything, and checkpoint at every opportunity.
"""

import functools
import multiprocessing
import os
import pkgutil
import re
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
lazy import resource

import fsodkit


@dataclass
class Ended:
    exit_code: int
    stderr: str
    operations: list[str]
    path: Path | None
    """The artifact that it printed."""

    @property
    def checkpoints(self):
        return sum(bool(re.fullmatch("rename .*/scratch/.*", line)) for line in self.operations)


def fill_disk(room=64):
    """From now on no file can grow beyond `room` bytes, whichever library writes it."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))


def pause(connection):
    connection.send("paused")
    connection.recv()


@functools.cache
def context():
    process_context = multiprocessing.get_context("forkserver")
    module_names = [
        module.name
        for module in pkgutil.walk_packages(fsodkit.__path__, "fsodkit.")
        if "__" not in module.name
    ]
    process_context.set_forkserver_preload([*module_names, "pytest", "torch._dynamo", __name__])
    return process_context


class Command:
    def __init__(self, folder, args, inject_fault=None, point=()):
        """Starts `fsodkit ARGS` in `folder`."""
        self.outputs, write_ends = zip(*(context().Pipe(duplex=False) for _ in range(2)), strict=True)
        run_args = (str(folder), [str(arg) for arg in args], inject_fault, list(point), write_ends)
        self.process = context().Process(target=_run, args=run_args, daemon=True)
        self.process.start()
        for write_end in write_ends:
            write_end.close()

    def wait(self):
        stderr, stdout = (_read_until_eof(output) for output in self.outputs)
        self.process.join()
        operations = re.findall(r"^> (.*)\n", stderr, re.MULTILINE)
        messages = re.sub(r"^> .*\n", "", stderr, flags=re.MULTILINE)
        return Ended(self.process.exitcode, messages, operations, Path(stdout.strip()) if stdout else None)


def _read_until_eof(output):
    with output:
        return b"".join(iter(lambda: os.read(output.fileno(), 1 << 16), b"")).decode()


def _run(directory, args, inject_fault, patterns, outputs):
    from fsodkit.cli.app import main
    from fsodkit.detector.runner import ParallelRunner
    from fsodkit.inference import checkpoint
    from fsodkit.training import loop

    for output, descriptor in zip(outputs, (2, 1), strict=True):
        os.dup2(output.fileno(), descriptor)
    os.chdir(directory)
    os.environ.pop("FSODKIT_WORKSPACE", None)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    loop.CHECKPOINT_SECONDS = checkpoint.CHECKPOINT_SECONDS = 0
    ParallelRunner.batch_size = 1
    lock = threading.RLock()

    def audit_hook(event, details):
        if event == "os.rename":
            operation = f"rename {details[1]}"
        elif event == "os.mkdir":
            operation = f"mkdir {details[0]}"
        elif event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR):
            operation = f"open {details[0]}"
        else:
            return
        with lock:
            os.write(2, f"> {operation}\n".encode())
            if patterns and re.search(patterns[0], operation):
                del patterns[0]
                if not patterns:
                    inject_fault()

    sys.addaudithook(audit_hook)
    main(args)
