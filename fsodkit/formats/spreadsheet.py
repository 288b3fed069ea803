"""Text cells that a spreadsheet shows as text instead of running them as formulas."""

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if it would start a formula, or already starts with an apostrophe."""
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def unescape_formula(cell: str) -> str:
    """Undo `guard`. An apostrophe that `guard` cannot have added, as in `'s-Hertogenbosch`, stays."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES) else cell
