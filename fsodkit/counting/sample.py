"""A sample of plots in a study area: drawing it, and recognising the detections that it was drawn for."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from fsodkit.counting.objects import match_scenes
from fsodkit.counting.plots import Plot
from fsodkit.counting.sampling import build_frame, clip_windows
from fsodkit.counting.study_area import StudyArea, compute_points, keep_polygons
from fsodkit.errors import InputError
from fsodkit.formats.writers.vector import get_unique_names
from fsodkit.structures.boxes import Ints, compute_areas
from fsodkit.structures.dataset import Dataset, normalize_class_name
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import Geometries

_DEFAULT_OBJECT_PX = 24
"""The assumed size of objects when the detections are points, or there are none."""


@dataclass(frozen=True)
class PlotSample:
    """n plots in draw order, located in a study area."""

    plots: Sequence[Plot]
    area: StudyArea
    scene_indices: Ints
    """(n,) into the images of `area`."""

    @classmethod
    def draw(
        cls,
        area: StudyArea,
        detections: Dataset,
        plot_count: int,
        seed: int,
        max_detections: int,
        min_score: float,
    ) -> Self:
        """Draw up to `plot_count` plots of at most `max_detections` each. `min_score` is only recorded."""
        instances = detections.instances
        sizes = np.sqrt(compute_areas(instances.boxes))
        object_size = float(np.median(sizes[sizes > 0])) if sizes.any() else _DEFAULT_OBJECT_PX
        points = compute_points(instances.boxes)
        frame = build_frame(area.regions, points, instances.image_indices, object_size, max_detections)
        indices = frame.draw_plots(plot_count, seed)
        scene_indices = frame.region_indices[indices]
        windows_px = frame.windows[indices] - np.tile(area.origins[scene_indices], 2)
        names = get_unique_names(area.images)
        design = f"{_hash_population(area, detections)}-{frame.digest[:8]}"
        plots = [
            Plot(
                plot=row + 1,
                checked=False,
                image=names[scene_indices[row]],
                xmin_px=xmin,
                ymin_px=ymin,
                xmax_px=xmax,
                ymax_px=ymax,
                detected=int(frame.detection_counts[index]),
                probability=float(f"{frame.probabilities[index]:.6g}"),
                frame_size=len(frame.windows),
                min_score=min_score,
                seed=seed,
                design=design,
            ).update_checksum()
            for row, (index, (xmin, ymin, xmax, ymax)) in enumerate(
                zip(indices, windows_px.tolist(), strict=True)
            )
        ]
        return cls(plots, area, scene_indices)

    @classmethod
    def from_plots(cls, plots: Sequence[Plot], file: Path, area: StudyArea) -> Self:
        """Locate `plots`, which were read from `file`, on the scenes of `area`."""
        names = list(dict.fromkeys(plot.image for plot in plots))
        indices = dict(zip(names, match_scenes(names, area.paths, file), strict=True))
        if missing := next((name for name in names if indices[name] < 0), None):
            raise InputError(
                f"{file} has plots on {missing}, which is not among the scenes. Give --images the scenes "
                "that the plots were drawn on, or draw new plots with --sample."
            )
        return cls(plots, area, np.array([indices[plot.image] for plot in plots]))

    @cached_property
    def polygons(self) -> Geometries:
        """(n,) in the plane: each plot's window, without nodata and what is outside the AOI."""
        origins = np.tile(self.area.origins[self.scene_indices], 2)
        windows = np.array([plot.window_px for plot in self.plots]) + origins
        return keep_polygons(clip_windows(windows, self.area.regions[self.scene_indices]))

    def select(self, indices: Ints) -> Self:
        """Return the plots at `indices`. The first plots of a sample are a sample too."""
        plots = [self.plots[index] for index in indices]
        return replace(self, plots=plots, scene_indices=self.scene_indices[indices])

    def copy_marks(self, earlier: Sequence[Plot], file: Path) -> Self:
        """Return the sample with `checked` as in `earlier`, the plots of `file`, which must be its start."""
        if [plot.checksum for plot in earlier] != [plot.checksum for plot in self.plots[: len(earlier)]]:
            raise InputError(
                f"A sample of {len(self.plots)} with these settings does not start with the plots "
                f"of {file}. Give a larger --sample, and the other settings of the first draw."
            )
        marked = [replace(plot, checked=old.checked) for plot, old in zip(self.plots, earlier, strict=False)]
        return replace(self, plots=[*marked, *self.plots[len(earlier) :]])

    def locate(self, instances: Instances) -> Ints:
        """Return the (N,) index of the plot that holds the centre of each of `instances`, or -1."""
        tree = shapely.STRtree(shapely.points(compute_points(instances.boxes)))
        plot_indices, rows = tree.query(self.polygons, "contains")
        located = np.full(len(instances), -1)
        located[rows] = plot_indices
        return located

    def is_drawn_for(self, detections: Dataset) -> bool:
        """Whether the study area and `detections` have the counts that they had when the plots were drawn."""
        if not self.plots[0].design.startswith(_hash_population(self.area, detections)):
            return False
        counts = np.bincount(self.locate(detections.instances) + 1, minlength=len(self.plots) + 1)[1:]
        return counts.tolist() == [plot.detected for plot in self.plots]


def _hash_population(area: StudyArea, detections: Dataset) -> str:
    counts = detections.instances.count_by_class(detections.classes)
    population = (
        sorted((normalize_class_name(name), count) for name, count in counts.items() if count),
        [(image.width, image.height) for image in area.images],
        f"{shapely.area(area.regions).sum():.3g}",
    )
    return "d" + hashlib.sha256(repr(population).encode()).hexdigest()[:11]
