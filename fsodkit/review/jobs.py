"""A stage in a child process, which keeps the page responsive, can be cancelled, and frees its memory."""

import logging
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from fsodkit.artifacts.store import Artifact
from fsodkit.credentials import redact_credentials
from fsodkit.errors import FsodkitError
from fsodkit.process import tune_process
from fsodkit.progress import Task, set_listener
lazy from fsodkit.stages.find import find

type Stage = Callable[[], Artifact]
"""A call that can be pickled."""


def run_find(**arguments: Any) -> Artifact:
    """Call `find`. A `Stage` that refers to this function is pickled without importing it."""
    return find(**arguments)


class Job:
    """A running call of `stage`. `on_success` receives its artifact, in a thread."""

    def __init__(self, stage: Stage, on_success: Callable[[Artifact], None]) -> None:
        self.is_running = True
        self.message = "Starting"
        self.tasks: Sequence[Task] = ()
        self.warnings: list[str] = []
        self.error: str | None = None
        self._is_cancelled = False
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_run_stage, args=(stage, sender))
        self._process.start()
        sender.close()
        self._thread = threading.Thread(target=self._receive_events, args=(receiver, on_success), daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        """Interrupt the process and wait for it to exit. The same inputs resume from its last checkpoint."""
        self._is_cancelled = True
        self._process.terminate()
        self._thread.join()

    def _receive_events(self, receiver: Connection, on_success: Callable[[Artifact], None]) -> None:
        has_result = False
        try:
            with suppress(EOFError), receiver:
                while True:
                    match receiver.recv():
                        case "tasks", tasks:
                            self.tasks = tasks
                        case "info", message:
                            self.message = message
                        case "warning", message:
                            self.warnings.append(message)
                        case "error", message:
                            self.error = message
                        case "result", path:
                            has_result = True
                            self.message = "Finishing"
                            on_success(Artifact.open(path))
        except (FsodkitError, OSError) as error:
            self.error = str(error)
        finally:
            self._process.join()
            if not (has_result or self.error or self._is_cancelled):
                self.error = (
                    f"The stage exited with code {self._process.exitcode}. See the terminal for the cause."
                )
            self.is_running = False


class _EventHandler(logging.Handler):
    def __init__(self, send: Callable[[str, object], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        level = "warning" if record.levelno >= logging.WARNING else "info"
        self._send(level, redact_credentials(record.getMessage()))


def _run_stage(stage: Stage, sender: Connection) -> None:
    """The child's entry point. It exits at its next event if the server has been killed."""
    tune_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    lock = threading.Lock()

    def send(name: str, value: object) -> None:
        try:
            with lock:
                sender.send((name, value))
        except BrokenPipeError:
            sys.exit(1)

    logger = logging.getLogger("fsodkit")
    logger.handlers = [_EventHandler(send)]
    logger.setLevel(logging.INFO)
    set_listener(lambda tasks: send("tasks", tasks))
    try:
        with suppress(KeyboardInterrupt):
            send("result", stage().path)
    except (FsodkitError, OSError) as error:
        send("error", redact_credentials(str(error)))
