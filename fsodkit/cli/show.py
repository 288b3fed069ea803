"""`fsodkit show`."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from fsodkit.cli.options import JsonOption, WorkspaceOption
from fsodkit.cli.output import configure_logging, print_columns, print_json
from fsodkit.credentials import redact_json
from fsodkit.report.lineage import format_lineage
lazy from fsodkit.artifacts.overview import trace_lineage
lazy from fsodkit.artifacts.store import Workspace

_MAX_VALUE_LENGTH = 200


def command(
    ref: Annotated[str, typer.Argument(metavar="REF", help="A path, model:v3 or model:TAG.")],
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show an artifact's settings, summary and lineage.

    \b
    Example:
      fsodkit show model:v2
    """
    configure_logging()
    store = Workspace.open(workspace)
    artifact = store.resolve(ref, (), hint="")
    manifest = artifact.manifest
    lineage = trace_lineage(store, artifact)
    entry = store.load_index().entries.get(artifact.id)
    tags = entry.tags if entry and entry.digest == artifact.digest else []
    if as_json:
        print_json(
            {
                "artifact": artifact.location,
                "id": artifact.id,
                "tags": tags,
                **manifest.model_dump(),
                "lineage": lineage.to_json(),
            }
        )
        return
    print_columns(
        [
            ("Artifact", ", tagged ".join([artifact.id, *tags])),
            ("Path", str(artifact.location)),
            ("Made", f"{manifest.created.astimezone():%Y-%m-%d %H:%M:%S} by {manifest.stage}"),
            ("Files", f"{len(manifest.files):,} ({decimal(artifact.size)})"),
            ("Digest", artifact.digest),
        ]
    )
    for title, table in (("Settings", manifest.settings), ("Summary", manifest.summary)):
        print(f"\n{title}")
        print_columns(list(_flatten_table(redact_json(table), "  ")))
    print("\nLineage", *format_lineage(lineage), sep="\n")


def _flatten_table(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the truncated JSON value of each leaf of `table`."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            text = json.dumps(value, ensure_ascii=False)
            if len(text) > _MAX_VALUE_LENGTH:
                text = f"{text[:_MAX_VALUE_LENGTH]}..."
            yield prefix + key, text
