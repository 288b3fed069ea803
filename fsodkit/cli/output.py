"""CLI output. The artifact's path or JSON goes to stdout, and everything else to stderr."""

import json
import logging
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console
lazy from pydantic_core import to_jsonable_python

from fsodkit.credentials import redact_credentials, redact_json
from fsodkit.runtime import distributed
lazy from fsodkit.artifacts.store import Artifact

console = Console(stderr=True, markup=False, emoji=False, highlight=False)
"""Markup is off so that user input is printed literally: style with `rich.text.Text` or `style=`."""


class _StderrHandler(logging.Handler):
    """Resolves `sys.stderr` for each record, because an active progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + redact_credentials(record.getMessage()), file=sys.stderr, flush=True)


def configure_logging(quiet: bool = False) -> None:
    """Send messages and progress to stderr; if `quiet`, only warnings."""
    quiet = quiet or not distributed.is_main_process()
    logger = logging.getLogger("fsodkit")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    console.quiet = quiet


def print_result(artifact: Artifact, as_json: bool, **extra_json: Any) -> None:
    """Print the artifact's path, or one JSON object with that path under "artifact"."""
    if not distributed.is_main_process():
        return
    if not as_json:
        print(artifact.path)
        return
    metadata = {"id": artifact.id, "reused": artifact.reused, "summary": artifact.manifest.summary}
    print_json({"artifact": artifact.path, **metadata, **extra_json})


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` of equal length to stdout as left-aligned columns, with credentials redacted."""
    rows = [list(map(redact_credentials, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def print_json(value: Any) -> None:
    """Print `value` to stdout as one line of JSON, with credentials redacted and NaN or infinity as null."""
    print(json.dumps(redact_json(to_jsonable_python(value, inf_nan_mode="null"))))
