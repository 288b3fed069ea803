"""The change between the counts of two dates."""

import math
from typing import Any

from fsodkit.counting.survey import Record
from fsodkit.errors import InputError, format_list
from fsodkit.structures.dataset import normalize_class_name

_AREA_TOLERANCE = 0.02
_KM_PER_DEGREE = 111.2


def compute_change(
    earlier: dict[str, Any], later: dict[str, Any], name: str, warnings: list[str]
) -> dict[str, Any]:
    """Return `later` minus `earlier`, two summaries of `count`, as `counts` and `zones`.

    Only what covers the same ground on both dates is compared. `name` identifies `earlier` in messages.
    """
    counts = _subtract_records(earlier["counts"], later["counts"]) if _has_same_centre(earlier, later) else {}
    zones = {
        zone: changes
        for zone, records in later["zones"].items()
        if (changes := _subtract_records(earlier["zones"].get(zone, {}), records))
    }
    hint = "Count both dates with the same --aoi or --zones, inside the imagery of both."
    if not counts and not zones:
        raise InputError(
            f"{name} has other classes, or covers another area, so there is no change to give. {hint}"
        )
    skipped_count = (not counts) + len(later["zones"]) - len(zones)
    if skipped_count:
        warnings.append(
            f"No change is given for {skipped_count} areas that differ from those of {name}. {hint}"
        )
    if names := [name for name, record in counts.items() if record["estimate"] is None]:
        warnings.append(
            f"The change is in detections, not objects, for {format_list(names, 5)}: a date has no estimate."
        )
    return {"since": name, "counts": counts, "zones": zones}


def _has_same_centre(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    if not earlier["centre"] or not later["centre"]:
        return True
    east, north = (second - first for first, second in zip(earlier["centre"], later["centre"], strict=True))
    east = math.remainder(east, 360) * math.cos(math.radians(later["centre"][1]))
    return _KM_PER_DEGREE * math.hypot(east, north) <= _AREA_TOLERANCE * math.sqrt(later["area_km2"])


def _subtract_records(earlier: dict[str, Record], later: dict[str, Record]) -> dict[str, Record]:
    """Return the change of each class of either date, if the areas agree.

    A layer does not list a class that has no detection. Dates whose classes all differ are not compared.
    """
    old_records = {normalize_class_name(name): record for name, record in earlier.items()}
    new_records = {normalize_class_name(name): record for name, record in later.items()}
    if old_records.keys().isdisjoint(new_records):
        return {}
    if not _has_same_area(next(iter(earlier.values())), next(iter(later.values()))):
        return {}
    absent = {"detected": 0, "estimate": None}
    changes = {}
    for key, name in {normalize_class_name(name): name for name in (*earlier, *later)}.items():
        old = old_records.get(key, absent)
        new = new_records.get(key, absent)
        change = {"detected": new["detected"] - old["detected"], "estimate": None, "low": None, "high": None}
        if old["estimate"] is not None and new["estimate"] is not None:
            # The two samples are independent, so the margins that point the same way add in quadrature.
            difference = new["estimate"] - old["estimate"]
            low = difference - math.hypot(new["estimate"] - new["low"], old["high"] - old["estimate"])
            high = difference + math.hypot(new["high"] - new["estimate"], old["estimate"] - old["low"])
            change |= {"estimate": difference, "low": math.floor(low), "high": math.ceil(high)}
        changes[name] = change
    return changes


def _has_same_area(old: Record, new: Record) -> bool:
    if old["area_km2"] is None or new["area_km2"] is None:
        return True
    return new["area_km2"] > 0 and math.isclose(old["area_km2"], new["area_km2"], rel_tol=_AREA_TOLERANCE)
