"""Assignment of scenes to the training and test subsets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

from fsodkit.data.declared import find_declared_split, find_image_lists, find_withheld_scenes
from fsodkit.errors import InputError
from fsodkit.formats.discovery import DatasetLayout
from fsodkit.formats.image_matching import ImageMatcher, get_stem
from fsodkit.formats.image_sets import find_image_set, read_image_set
from fsodkit.formats.labels import LabelledData
from fsodkit.formats.presets import Preset
from fsodkit.formats.raw_annotations import WarningCounter, format_quoted_list
from fsodkit.scenes.sources import list_scene_files, resolve_scene_paths
from fsodkit.settings.prepare_splits import DEFAULT_TEST_FRACTION, PrepareSplitsSettings
from fsodkit.structures.dataset import Dataset
lazy from fsodkit.data.footprints import find_seam_objects
lazy from fsodkit.data.leakage import SceneGraph
lazy from fsodkit.data.sampling import sample_test_scenes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SceneSplit:
    """The settings and image sets that determine a dataset's training and test scenes."""

    settings: PrepareSplitsSettings
    train_sets: Sequence[Path] = ()
    """Lists or directories of training scenes. If empty, every scene outside the test set."""
    test_sets: Sequence[Path] = ()
    """Lists or directories of test scenes. If empty, the dataset's own test set, or else a random sample."""
    has_explicit_list: bool = False

    @classmethod
    def plan(
        cls,
        layout: DatasetLayout,
        preset: Preset | None,
        test_list: Path | None,
        settings: PrepareSplitsSettings,
    ) -> Self:
        """Locate the image sets of a dataset, without reading them.

        Args:
            layout: The dataset's files.
            preset: The benchmark whose image sets apply, unless `settings.test_fraction` is set.
            test_list: A list or directory of test scenes, which replaces the preset's test sets.
        """
        if settings.test_fraction is not None:
            if test_list:
                raise InputError("--test-list and --test-fraction both choose the test scenes. Give one.")
            return cls(settings)
        if test_list and not test_list.exists():
            raise InputError(f"The test list {test_list} is not a file or a directory. Check the path.")
        train_patterns = preset.train if preset else None
        test_patterns = preset.test if preset else None
        train = {pattern: find_image_set(pattern, layout) for pattern in train_patterns or ()}
        test = {pattern: find_image_set(pattern, layout) for pattern in test_patterns or ()}
        train_sets = [path for path in train.values() if path]
        if test_list:
            return cls(settings, train_sets, [test_list], has_explicit_list=True)
        if missing := [pattern.split("|")[0] for pattern, path in (train | test).items() if not path]:
            raise InputError(
                f"Preset {settings.preset} takes its image sets from {format_quoted_list(missing)}, "
                "not found among the sources. Add the directory that contains them, "
                "or split with --test-list or --test-fraction."
            )
        return cls(settings, train_sets, [path for path in test.values() if path])

    @property
    def uses_declared_split(self) -> bool:
        """Whether the dataset's own split applies, if it has one."""
        return not self.test_sets and self.settings.test_fraction is None

    def list_image_lists(self, layout: DatasetLayout) -> list[Path]:
        """Return the dataset's own image lists, if they apply. A preset names the lists that it uses."""
        return find_image_lists(layout) if self.uses_declared_split and not self.settings.preset else []

    def list_sources(self, layout: DatasetLayout) -> list[str | Path]:
        """Return every file that the split depends on.

        Their order is part of the reuse key. The test list, or the images of a test directory, come first, so
        that the key differs between two lists that are both among the dataset's own files.
        """
        scenes = list_scene_files(layout.image_paths)
        labels = [*layout.files, *layout.auxiliary_files]
        lists = [path for path in (*self.train_sets, *self.test_sets) if not path.is_dir()]
        if not self.has_explicit_list:
            return [*scenes, *labels, *lists, *self.list_image_lists(layout)]
        if self.test_sets[0].is_dir():
            return [*resolve_scene_paths(self.test_sets), *labels, *scenes, *lists]
        return [*self.test_sets, *scenes, *labels, *lists]

    def apply(
        self, dataset: Dataset, layout: DatasetLayout, data: LabelledData, warning_counter: WarningCounter
    ) -> Dataset:
        """Return `dataset` with each image's subset set, without the images that are in neither subset."""
        images = dataset.images
        settings = self.settings

        def add_warning(reason: str, indices: set[int]) -> None:
            warning_counter.add(reason, len(indices), (images[index].id for index in sorted(indices)))

        @cache
        def get_graph() -> SceneGraph:
            # A benchmark's published sets stay comparable with the literature unless they hold true copies.
            return SceneGraph.build(images, copies_only=bool(settings.preset and self.test_sets))

        def remove_related(train: set[int], test: set[int]) -> set[int]:
            related = get_graph().find_related(test) & train - test if test else set()
            add_warning(
                "scenes that share ground or content with a test scene, left out of training", related
            )
            if not train - test - related:
                raise InputError(
                    "No scene is left for training: every other scene overlaps or duplicates a test "
                    f"scene ({format_quoted_list(images[index].id for index in sorted(related))}). "
                    "Choose other test scenes "
                    "with --test-list or --test-fraction, or add scenes of another area."
                )
            return train - test - related

        def sample_scenes(candidates: set[int], fraction: float, purpose: str) -> set[int]:
            if not fraction or len(candidates) == 1:
                return set()
            salt = f"{purpose} {settings.seed}"
            if sampled := sample_test_scenes(get_graph(), data.scenes, candidates, fraction, salt):
                return sampled
            raise InputError(
                f"No independent {purpose} set exists: the scenes "
                f"{format_quoted_list(images[index].id for index in sorted(candidates))} all overlap or "
                "duplicate each other. Add scenes of another area, cut these into tiles with "
                "`fsodkit tile`, or use --test-fraction 0 for no test set."
            )

        train, test = self._read_sets(layout, data, warning_counter)
        add_warning("scenes in both image sets, used only for testing", train & test)
        add_warning("scenes in neither image set, left out", set(range(len(images))) - train - test)
        train -= test
        if not train:
            raise InputError("No scene is left for training. List fewer test scenes, or give more images.")
        if not test and not self.test_sets:
            fraction = DEFAULT_TEST_FRACTION if settings.test_fraction is None else settings.test_fraction
            test = sample_scenes(train, fraction, "test")
        train = remove_related(train, test)
        if settings.validation_fraction:
            add_warning("test scenes left out in favour of validation scenes", test)
            test = sample_scenes(train, settings.validation_fraction, "validation")
            train = remove_related(train, test)
        assigned_images = tuple(
            replace(image, subset="test" if index in test else "train") for index, image in enumerate(images)
        )
        keep = np.isin(np.arange(len(images)), list(train | test))
        dataset = replace(dataset, images=assigned_images).filter_images(keep)
        if not test or (settings.preset and self.test_sets):
            return dataset
        is_on_seam = find_seam_objects(dataset)
        instances = dataset.instances
        scene_ids = [dataset.images[index].id for index in instances.image_indices[is_on_seam]]
        warning_counter.add("training labels ignored as part of a test object", len(scene_ids), scene_ids)
        return replace(dataset, instances=replace(instances, ignore=instances.ignore | is_on_seam))

    def _read_sets(
        self, layout: DatasetLayout, data: LabelledData, warning_counter: WarningCounter
    ) -> tuple[set[int], set[int]]:
        """Return the training and test image indices. Before sampling, the training set holds both."""
        all_indices = set(range(len(data.dataset.images)))
        image_lists = self.list_image_lists(layout)
        if self.uses_declared_split and (declared := find_declared_split(layout, data, image_lists)):
            if declared.test:
                log.info("Testing on %s; --test-fraction draws another split.", declared.description)
            return declared.train, declared.test
        matcher = ImageMatcher.from_images(data.dataset.images)
        test = _read_image_sets(self.test_sets, matcher, warning_counter, strict=self.has_explicit_list)
        if not self.train_sets:
            return all_indices - test - find_withheld_scenes(layout, data), test
        return _read_image_sets(self.train_sets, matcher, warning_counter), test


def _read_image_sets(
    paths: Sequence[Path], matcher: ImageMatcher, warning_counter: WarningCounter, strict: bool = False
) -> set[int]:
    scenes: set[int] = set()
    for path in paths:
        image_indices, unmatched_names = read_image_set(path, matcher)
        if strict and unmatched_names:
            raise InputError(
                f"{path} names {format_quoted_list(unmatched_names)}, not among the labelled scenes. "
                "List one scene per line, like "
                f"{get_stem(matcher.paths[0])!r}; --unlabelled background keeps scenes that have no labels."
            )
        if strict and not image_indices:
            raise InputError(
                f"{path} names no scene. List one per line, or use --test-fraction 0 for no test set."
            )
        warning_counter.add(
            "listed scenes that are missing, so this is not the whole benchmark",
            len(unmatched_names),
            unmatched_names,
        )
        scenes |= image_indices
    return scenes
