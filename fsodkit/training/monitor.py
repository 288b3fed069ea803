"""Recording a training run as TensorBoard events, with validation metrics at intervals."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy from tensorboard.compat.proto.event_pb2 import Event, SessionLog
lazy from tensorboard.compat.proto.summary_pb2 import Summary
lazy from tensorboard.summary.writer.record_writer import RecordWriter

log = logging.getLogger(__name__)

type Validator = Callable[[], dict[str, float]]
"""Returns metrics by name. It must change no weight and draw no random number."""

VALIDATION_COUNT = 4
"""Validations in a run, at equal intervals that end with its last step."""
_MAX_VALIDATION_TIME_FRACTION = 0.1


class Monitor:
    """Writes the scalars of a run to `directory`, with the metrics of `validate` if there is one."""

    def __init__(self, directory: Path, validate: Validator | None = None) -> None:
        self.directory = directory
        self.validate = validate

    @contextmanager
    def open(self, steps: range) -> Iterator[None]:
        """Open an event file for `steps`, which count from 0. It supersedes the events of those steps."""
        if not steps.start and self.directory.exists():
            shutil.rmtree(self.directory)
        self._validation_steps = {
            math.ceil(steps.stop * index / VALIDATION_COUNT) for index in range(1, VALIDATION_COUNT + 1)
        }
        self._last_step = steps.stop
        self._validation_s = 0.0
        self._started = time.monotonic()
        self.directory.mkdir(parents=True, exist_ok=True)
        # `SummaryWriter` writes on a thread of its own, which a full disk ends with a traceback.
        with (self.directory / f"events.out.tfevents.{time.time_ns()}").open("xb") as file:
            self._writer = RecordWriter(file)
            self._write_event(file_version="brain.Event:2")
            self._write_event(step=steps.start + 1, session_log=SessionLog(status=SessionLog.START))
            yield

    def record_step(self, step_count: int, scalars: Mapping[str, float]) -> None:
        """Write `scalars`, by tag, as of `step_count` completed steps, and validate if that is due."""
        self._write_scalars(step_count, scalars)
        if not self.validate or step_count not in self._validation_steps:
            return
        started = time.monotonic()
        is_over_budget = self._validation_s > _MAX_VALIDATION_TIME_FRACTION * (started - self._started)
        if is_over_budget and step_count < self._last_step:
            return
        metrics = self.validate()
        self._validation_s += time.monotonic() - started
        self._write_scalars(step_count, {f"validation/{name}": value for name, value in metrics.items()})
        formatted = ", ".join(f"{name} {100 * value:.1f}" for name, value in metrics.items())
        log.info("Validation sample at step %d: %s", step_count, formatted)

    def _write_scalars(self, step_count: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write_event(step=step_count, summary=Summary(value=values))

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
