"""Progress on stderr: a bar on a terminal, an occasional plain line in a log.

Both are silent unless the `fsodkit` logger is at level INFO, as the command line sets it.
"""

import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic

lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
lazy from rich.table import Column

LOG_INTERVAL_S = 30
_LISTENER_INTERVAL_S = 0.25

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Task:
    """The state of one running loop."""

    description: str
    total: int | None
    done: int = 0
    remaining_s: float | None = None


_listener: Callable[[list[Task]], None] | None = None
_tasks: list[Task] = []


def set_listener(listener: Callable[[list[Task]], None] | None) -> None:
    """Report progress to `listener` instead of stderr. It receives the running loops, outermost first."""
    global _listener
    _listener = listener


def track[T](
    iterable: Iterable[T], description: str, total: int | None = None, get_status: Callable[[], str] = str
) -> Iterator[T]:
    """Yield the items while showing their count, the time left and `get_status()`. Loops can be nested."""
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    if _listener:
        return _track_with_listener(iterable, Task(description, total), _listener)
    if not log.isEnabledFor(logging.INFO):
        return iter(iterable)
    track_on_stderr = _track_with_bar if sys.stderr.isatty() else _track_with_log
    return track_on_stderr(iterable, description, total, get_status)


def close_bars() -> None:
    """Stop the progress display and restore the terminal, after an error has interrupted a loop."""
    if _get_progress.cache_info().currsize:
        _get_progress().stop()
        _get_progress.cache_clear()


def _track_with_listener[T](
    iterable: Iterable[T], task: Task, listener: Callable[[list[Task]], None]
) -> Iterator[T]:
    started = last_report = monotonic()
    _tasks.append(task)
    try:
        listener(_tasks)
        for item in iterable:
            yield item
            task.done += 1
            now = monotonic()
            if task.total:
                task.remaining_s = (now - started) / task.done * max(0, task.total - task.done)
            if now - last_report >= _LISTENER_INTERVAL_S:
                last_report = now
                listener(_tasks)
    finally:
        _tasks.remove(task)
    listener(_tasks)


def _track_with_log[T](
    iterable: Iterable[T], description: str, total: int | None, get_status: Callable[[], str]
) -> Iterator[T]:
    started = last_line = monotonic()
    for done, item in enumerate(iterable, start=1):
        yield item
        now = monotonic()
        if now - last_line < LOG_INTERVAL_S:
            continue
        last_line = now
        if total and done <= total:
            remaining = timedelta(seconds=round((now - started) / done * (total - done)))
            counts = f"{done}/{total}, {remaining} left"
        else:
            counts = str(done)
        log.info("%s: %s", description, ", ".join(filter(None, [counts, get_status()])))


def _track_with_bar[T](
    iterable: Iterable[T], description: str, total: int | None, get_status: Callable[[], str]
) -> Iterator[T]:
    progress = _get_progress()
    task = progress.add_task(description, total=total, status="")
    progress.start()
    try:
        for item in iterable:
            yield item
            progress.update(task, advance=1, status=get_status())
    finally:
        progress.remove_task(task)
        if not progress.tasks:
            progress.stop()


@functools.cache
def _get_progress() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        # The one column that wraps, so that a narrow terminal still shows all the others.
        TextColumn("{task.fields[status]}", markup=False, table_column=Column()),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=120,
    )
