import numpy as np
import pytest

from fsodkit.methods.size_variation import adapt_to_size_ratio, measure_size_ratio
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.structures.instances import Instances
from fsodkit.training.images import LabelledImage


def create_image(label, side, count=1):
    instances = Instances.from_boxes([[0, 0, side, side]] * count, labels=[label] * count)
    return LabelledImage.from_array(np.zeros((8, 8, 3), np.uint8), instances)


def test_the_size_ratio_is_the_median_of_the_base_classes():
    sides = {0: (10, 20), 1: (10, 50), 2: (10, 90), 4: (1, 1000)}
    images = [create_image(label, side) for label, pair in sides.items() for side in pair]
    assert measure_size_ratio(images, 4) == 5
    assert measure_size_ratio([], 4) == 1


def test_a_crowded_image_counts_once():
    assert measure_size_ratio([create_image(0, 10, count=100), create_image(0, 40)], 1) == 4


@pytest.mark.parametrize(
    ("ratio", "zoom", "overlay"), [(2, (0.5, 1), 0), (5.5, (0.425, 1.25), 0.35), (30, (0.35, 1.5), 0.7)]
)
def test_the_zoom_and_the_overlay_grow_with_the_size_ratio(ratio, zoom, overlay):
    settings = adapt_to_size_ratio(FinetuneSettings(shots=1, zoom=(0.5, 1), adapt_zoom=True), ratio)
    assert settings.zoom == pytest.approx(zoom)
    assert settings.overlay == pytest.approx(overlay)


def test_an_explicit_zoom_and_overlay_are_kept():
    settings = adapt_to_size_ratio(FinetuneSettings(shots=1, zoom=(0.5, 1), overlay=0), 30)
    assert (settings.zoom, settings.overlay) == ((0.5, 1), 0)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, True), ({"zoom": (1, 2)}, False), ({"method": "tfa"}, False)]
)
def test_only_the_default_zoom_adapts(options, expected):
    assert FinetuneSettings(shots=1, **options).adapt_to_inputs(True, True).adapt_zoom == expected
