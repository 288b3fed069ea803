"""The edits that the page can make, with their checks and their undo history."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import shapely

from fsodkit.data.examples import MAX_CLASSES
from fsodkit.errors import InputError
from fsodkit.formats.discovery import discover_layout
from fsodkit.formats.labels import read_layout
from fsodkit.review.edits_file import ConflictError
from fsodkit.review.features import Box, Change, Feature, FeatureKey, Role, create_features, stack_boxes
from fsodkit.review.session import Session
from fsodkit.structures.dataset import normalize_class_name
from fsodkit.structures.instances import Origin, ShapeSource


class Editor:
    """Applies edits to `session`. Each touches only its own features, so tabs do not overwrite each other."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._history: dict[int, Change] = {}
        self._change_ids = count(1)

    def edit(self, image_index: int, added: Sequence[Feature], removed: Sequence[FeatureKey]) -> int:
        """Add and remove features on one scene atomically, and return an id for `revert`."""
        edits = self._session.edits
        image = self._session.images[image_index]
        for feature in added:
            xmin, ymin, xmax, ymax = feature.box
            is_degenerate = (xmin == xmax) != (ymin == ymax)
            if is_degenerate or xmax <= 0 or ymax <= 0 or xmin >= image.width or ymin >= image.height:
                raise InputError(f"Invalid box {feature.box}: expected a point or an area on the scene.")
            if feature.role in (Role.EXAMPLES, Role.TRUTH) and not feature.label:
                raise InputError("An object needs a class. Add one in step 1.")
            # An adjusted object may leave its plot. A new one would be in no count and no export.
            is_new_truth = feature.role == Role.TRUTH and not removed
            if is_new_truth and not self._session.get_plot_area(image_index).intersects(feature.centre):
                raise InputError("That centre is outside the plots, so it is not counted. Add it in step 3.")
        return self._apply(Change(added, [edits.get_feature(image_index, key) for key in set(removed)]))

    def revert(self, change_id: int) -> int:
        """Undo a change, and return the id whose `revert` redoes it."""
        if change_id not in self._history:
            raise ConflictError("That edit can no longer be undone.")
        return self._apply(self._history.pop(change_id).invert())

    def clear_history(self) -> None:
        self._history.clear()

    def add_class(self, name: str) -> None:
        classes = self._session.list_classes()
        if len(classes) >= MAX_CLASSES:
            raise InputError(f"There are {len(classes)} classes, which is the limit.")
        self._session.edits.save_state(classes=[*classes, name])

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Rename a class that the current model does not have."""
        session = self._session
        old_key = normalize_class_name(old_name)
        if session.round and old_key in map(normalize_class_name, session.round.classes):
            raise InputError(f"The class {old_name!r} cannot be renamed, because the model has learned it.")
        removed = [
            feature
            for feature in session.edits.list_features()
            if feature.label and normalize_class_name(feature.label) == old_key
        ]
        classes = [new_name if name == old_name else name for name in session.list_classes()]
        added = [replace(feature, label=new_name) for feature in removed]
        session.apply(Change(added, removed), classes=classes)

    def import_examples(self, file: Path) -> None:
        """Add the objects of the label file `file` as examples, except those that were imported before."""
        session = self._session
        settings = session.options.settings
        paths = [image.path for image in session.images]
        layout = discover_layout(paths, file, settings.label_format, layer_role=Role.EXAMPLES)
        dataset = read_layout(layout, settings.label_field, "unknown", keep_points=True).dataset
        instances = dataset.instances[~dataset.instances.ignore]
        image_indices = np.array([paths.index(image.path) for image in dataset.images], np.int64)
        instances = replace(instances, image_indices=image_indices[instances.image_indices])
        features = create_features(Role.EXAMPLES, instances, dataset.classes)
        by_key = {f"{session.edits.image_names[item.image_index]} {item.box}": item for item in features}
        imported = set(session.edits.state.get("imported", ()))
        added = [feature for key, feature in by_key.items() if key not in imported]
        session.apply(Change(added), imported=sorted(imported | by_key.keys()))
        session.refresh(force=True)

    def import_round_examples(self) -> None:
        """Add the examples in a result of `find` that was run outside the page, unless they are marked."""
        session = self._session
        current = session.get_round()
        added = []
        for index, scene in enumerate(current.scenes):
            is_new = scene.instances.origin == Origin.EXAMPLE
            features = [item for item in session.edits.list_features(index) if item.role != Role.COMPLETE]
            if features:
                is_new[scene.match_boxes(stack_boxes(features))[1]] = False
            examples = scene.instances[is_new]
            added += create_features(
                Role.EXAMPLES, examples, current.classes, examples.shape_sources == ShapeSource.EXAMPLE
            )
        session.apply(Change(added), opened_digest=current.artifact.digest)

    def _apply(self, change: Change) -> int:
        session = self._session
        image_indices = {feature.image_index for feature in (*change.added, *change.removed)}
        for image_index in image_indices:
            self._check_plots(change, image_index)
            self._check_duplicates(change, image_index)
        saved = session.apply(change)
        change_id = next(self._change_ids)
        self._history[change_id] = saved
        return change_id

    def _check_duplicates(self, change: Change, image_index: int) -> None:
        """Refuse a second verdict on one box, which a tab sends before it has seen another tab's."""

        def identify(feature: Feature) -> tuple[Role, Box]:
            return Role.EXAMPLES if feature.role == Role.REJECTS else feature.role, feature.box

        removed_keys = {feature.key for feature in change.removed}
        features = self._session.edits.list_features(image_index)
        existing = {identify(feature) for feature in features if feature.key not in removed_keys}
        if not existing.isdisjoint(map(identify, change.added)):
            raise ConflictError("That object was already marked, perhaps in another tab.")

    def _check_plots(self, change: Change, image_index: int) -> None:
        """Keep training labels out of the sample plots, whose objects are in `truth`."""
        area = self._session.get_plot_area(image_index)
        if area.is_empty:
            return
        geometries = [
            feature.geometry if feature.role == Role.COMPLETE else feature.centre
            for feature in (*change.added, *change.removed)
            if feature.role != Role.TRUTH
        ]
        if np.any(shapely.intersects(geometries, area) & ~shapely.touches(geometries, area)):
            raise ConflictError(
                "That lies in a sample plot. Correct it in step 4, or close the sample there."
            )
