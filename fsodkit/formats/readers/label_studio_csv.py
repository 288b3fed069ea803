"""Label Studio's CSV export, which is its JSON-MIN export with each list of regions in a cell."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from fsodkit.errors import InputError
from fsodkit.formats.raw_annotations import read_text

_MAX_MB = 500


def parse_label_studio_csv(file: Path) -> list[dict[str, Any]]:
    """Return the rows of `file` as JSON-MIN records."""
    text = read_text(file, _MAX_MB)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # One cell has all of an image's regions.
    reader = csv.DictReader(io.StringIO(text), restval="", strict=True)
    try:
        return [{name: _parse_cell(cell) for name, cell in row.items() if name} for row in reader]
    except (csv.Error, ValueError, RecursionError) as error:
        raise InputError(
            f"{file}, line {reader.line_num}: invalid Label Studio CSV ({error}). Export it again, as JSON."
        ) from error


def _parse_cell(cell: str) -> Any:
    return json.loads(cell) if cell.startswith("[{") else cell
