"""The detections that are counted, with their study area and zones, and their table of counts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely

from fsodkit.counting.objects import locate_boxes, locate_layer, read_feature_table, read_pixel_labels
from fsodkit.counting.study_area import StudyArea, compute_points
from fsodkit.counting.zones import Zones, project_zones, reproject_zones
from fsodkit.errors import InputError
from fsodkit.formats.discovery import DatasetLayout
from fsodkit.formats.fields import format_class_name
from fsodkit.formats.writers.vector import get_unique_names
from fsodkit.settings.count import CountSettings
from fsodkit.structures.boxes import Floats, Ints
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances

type Record = dict[str, Any]
"""The figures of one class in one area, by their JSON key."""

MAX_TABLE_CELLS = 2_000_000
_TIE_BREAK_MAP_UNITS = 1e-8
_MIN_DATE_OVERLAP = 0.5
_MIN_DATE_DETECTIONS = 10


@dataclass(frozen=True)
class Survey:
    """Detections of every score, each object once, in the coordinates of the zones."""

    detections: Dataset
    area: StudyArea | None
    """None if the scenes are not known. The coordinates are then those of the file of detections."""
    input_scores: Floats
    """Of the detections that were read, with those outside the study area."""
    zones: Zones = field(default_factory=Zones.create_empty)
    area_km2: float = np.nan
    warnings: Sequence[str] = ()

    @classmethod
    def from_scenes(
        cls,
        source: Dataset | DatasetLayout,
        file: Path,
        area: StudyArea,
        zones: Path | None,
        settings: CountSettings,
    ) -> Self:
        """Locate the detections of `source`, which come from `file`, in `area`."""
        if isinstance(source, DatasetLayout) and source.format == "vector":
            layer, table = read_feature_table(source, settings.label_field)
            detections = locate_layer(layer, table, file, area)
            input_scores = table.instances.scores
        else:
            boxes = source if isinstance(source, Dataset) else read_pixel_labels(source, settings.label_field)
            detections, input_scores = locate_boxes(boxes, file, area, merge=True)
        area_km2 = float(shapely.area(area.regions) @ area.pixel_areas_km2)
        zone_set = project_zones(zones, settings.zone_field, area) if zones else Zones.create_empty()
        return cls(detections, area, input_scores, zone_set, area_km2)

    @classmethod
    def from_file(
        cls, layout: DatasetLayout, zones: Path | None, aoi: Path | None, settings: CountSettings
    ) -> Self:
        """Read the detections of `layout` without their scenes."""
        file = layout.files[0]
        if layout.format != "vector":
            if zones or aoi or layout.needs_images:
                raise InputError(f"{file} has no map coordinates. Name its scenes with --images.")
            detections = read_pixel_labels(layout, settings.label_field)
            return cls(detections, None, detections.instances.scores)
        layer, table = read_feature_table(layout, settings.label_field)
        scene_names = [*map(format_class_name, layer.fields.get("image", [""] * len(layer.fids)))]
        names, image_indices = np.unique(np.array(scene_names, str), return_inverse=True)
        images = tuple(Image(name, name, 0, 0) for name in names.tolist()) if any(names) else ()
        instances = replace(table.instances, image_indices=image_indices)
        survey = cls(Dataset(images, table.classes, instances), None, instances.scores)
        if layer.crs:
            survey._check_one_date(file)
        if aoi:
            aoi_zone = survey._read_map_zones(aoi, None, layer.crs, "aoi")
            inside = instances[np.sort(aoi_zone.locate(survey.compute_points(instances))[0])]
            detections = replace(survey.detections, instances=inside)
            survey = replace(survey, detections=detections, area_km2=aoi_zone.areas_km2[0])
        if zones and aoi:
            raise InputError("--zones and --aoi together need the scenes. Name them with --images.")
        if zones:
            warning = "The scenes are not known, so a zone's density is over all of it. Give --images."
            zone_set = survey._read_map_zones(zones, settings.zone_field, layer.crs, "zones")
            survey = replace(survey, zones=zone_set, warnings=[warning])
        return survey

    def compute_points(self, instances: Instances) -> Floats:
        """Return the (N, 2) points by which `instances` are assigned to plots and zones."""
        return (
            compute_points(instances.boxes)
            if self.area
            else compute_points(instances.boxes, _TIE_BREAK_MAP_UNITS)
        )

    def filter_scores(self, min_score: float) -> Dataset:
        """Return the detections that score `min_score` or more."""
        instances = self.detections.instances
        return replace(self.detections, instances=instances[instances.scores >= min_score])

    def tabulate(self, instances: Instances, class_count: int, groups: Ints, group_count: int) -> Floats:
        """Return (group_count, 1 + Z, class_count) counts of `instances`: in all, then in each zone.

        `groups` is the (N,) group of each instance, such as its plot.
        """
        shape = (group_count, 1 + len(self.zones.names), class_count)
        if np.prod(shape) > 10 * MAX_TABLE_CELLS or np.prod(shape[1:]) > MAX_TABLE_CELLS:
            raise InputError(
                f"{len(self.zones.names):,} zones, {class_count:,} classes and {group_count:,} plots "
                "are above the limit of one table. Check --label-field, or give fewer zones."
            )
        table = np.zeros(shape)
        rows, zone_indices = self.zones.locate(self.compute_points(instances))
        np.add.at(table, (groups, 0, instances.labels), 1)
        np.add.at(table, (groups[rows], 1 + zone_indices, instances.labels[rows]), 1)
        return table

    def tabulate_totals(self, instances: Instances, class_count: int) -> Floats:
        """Return (1 + Z, class_count) counts of `instances`: in all, then in each zone."""
        return self.tabulate(instances, class_count, np.zeros(len(instances), int), 1)[0]

    def build_records(self, detections: Dataset, estimates: dict[str, Floats]) -> dict[str, Any]:
        """Return the `counts`, `zones` and `scenes` of a summary.

        Args:
            detections: Those that are counted.
            estimates: (1 + Z, C) arrays by JSON key, or none if no plot is checked. NaN is unknown.
        """
        classes = detections.classes
        instances = detections.instances
        detected = self.tabulate_totals(instances, len(classes))
        areas_km2 = np.r_[self.area_km2, self.zones.areas_km2]
        columns = {key: np.full(detected.shape, np.nan) for key in _ESTIMATE_KEYS} | estimates
        total, *zones = _build_records(classes, areas_km2, {"detected": detected, **columns})
        for records, coverage in zip(zones, self.zones.coverage, strict=True):
            for record in records.values():
                record["coverage"] = _round_value(coverage)
        scenes = []
        if detections.images:
            by_scene = np.zeros((len(detections.images), len(classes)))
            np.add.at(by_scene, (instances.image_indices, instances.labels), 1)
            scene_areas = np.full(len(by_scene), np.nan)
            if self.area:
                scene_areas = shapely.area(self.area.regions) * self.area.pixel_areas_km2
            scenes = _build_records(classes, scene_areas, {"detected": by_scene})
        scene_names = (
            get_unique_names(detections.images) if self.area else [image.path for image in detections.images]
        )
        return {
            "counts": total,
            "zones": dict(zip(self.zones.names, zones, strict=True)),
            "scenes": dict(zip(scene_names, scenes, strict=True)),
        }

    def _read_map_zones(self, path: Path, name_field: str | None, crs: str | None, role: str) -> Zones:
        zones = reproject_zones(path, name_field, crs, role)
        boxes = self.detections.instances.boxes
        if len(boxes):
            extent = shapely.box(*boxes[:, :2].min(0), *boxes[:, 2:].max(0))
            if not shapely.intersects(extent, shapely.envelope(zones.polygons)).any():
                raise InputError(
                    f"No polygon of {path} is near the detections. Check that both layers declare their true "
                    "CRS. If there really is no detection in them, name the scenes with --images."
                )
        return zones

    def _check_one_date(self, file: Path) -> None:
        """Refuse a layer in which the detections of two scenes cover the same ground."""
        images = self.detections.images
        if len(images) < 2:
            return
        hulls = np.array(
            [
                shapely.multipoints(part.boxes[:, :2]).convex_hull
                if image.path and len(part) >= _MIN_DATE_DETECTIONS
                else None
                for image, part in zip(
                    images, self.detections.instances.split_by_image(len(images)), strict=True
                )
            ]
        )
        pairs = shapely.STRtree(hulls).query(hulls, "intersects")
        for first, second in pairs[:, pairs[0] < pairs[1]].T:
            if (
                hulls[first].intersection(hulls[second]).area
                > _MIN_DATE_OVERLAP * hulls[first].union(hulls[second]).area
            ):
                raise InputError(
                    f"{file}: the detections of {images[first].path} and {images[second].path} cover "
                    "the same ground, so objects would count twice. Name one date's scenes with --images."
                )


_ESTIMATE_KEYS = ("estimate", "low", "high", "precision", "recall")


def _build_records(
    classes: Sequence[str], areas_km2: Floats, columns: dict[str, Floats]
) -> list[dict[str, Record]]:
    """Return a record for each area and class of the (A, C) `columns`. Density is of the estimate, if any."""
    counts = columns.get("estimate", columns["detected"])
    counts = np.where(np.isnan(counts), columns["detected"], counts)
    areas = np.broadcast_to(areas_km2[:, None], counts.shape)
    columns = columns | {"area_km2": areas, "density_per_km2": counts / np.where(areas > 0, areas, np.nan)}
    return [
        {
            name: {key: _round_value(values[row, label]) for key, values in columns.items()}
            for label, name in enumerate(classes)
        }
        for row in range(len(areas_km2))
    ]


def _round_value(value: float) -> int | float | None:
    if np.isnan(value):
        return None
    return int(value) if value.is_integer() else float(f"{value:.5g}")
