"""Formatting an artifact's lineage as a text tree."""

from fsodkit.errors import format_list
lazy from fsodkit.artifacts.overview import Lineage


def format_lineage(node: Lineage, prefix: str = "") -> list[str]:
    """Return the lines of the tree of `node`'s inputs and source files. `prefix` precedes the first line."""
    description = f"{node.stage}, as above" if node.repeated else node.stage or "not in this workspace"
    subtrees = [format_lineage(parent, f"{name}: ") for name, parent in node.inputs.items()]
    if node.sources:
        subtrees.append([format_list(node.sources)])
    lines = [f"{prefix}{node.id} ({description})"]
    for index, (first_line, *other_lines) in enumerate(subtrees):
        is_last = index == len(subtrees) - 1
        connector = "└── " if is_last else "├── "
        indent = "    " if is_last else "│   "
        lines.append(connector + first_line)
        lines.extend(indent + line for line in other_lines)
    return lines
