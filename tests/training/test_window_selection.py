import numpy as np

from fsodkit.structures.instances import Instances, Origin
from fsodkit.training.images import LabelledImage
from fsodkit.training.window_selection import select_windows


def test_selected_windows_are_bounded_and_hold_negatives_and_examples_but_no_blank():
    pixels = np.random.default_rng(0).integers(0, 255, (10, 10, 3), np.uint8)
    empty = Instances.from_boxes()
    contents = [empty] * 50 + [Instances.from_boxes([0, 0, 5, 5])] * 50
    contents.append(Instances.from_boxes([0, 0, 5, 5], origin=Origin.NEGATIVE))
    windows = [LabelledImage.from_array(pixels, instances) for instances in contents]
    windows += [LabelledImage.from_array(0 * pixels, empty)] * 50
    selected = select_windows(windows, 700, np.random.default_rng(0))
    origins = [window.instances.origin.tolist() for window in selected]
    assert origins.count([Origin.ANNOTATION]) == 3 and origins[0] == [] and origins[-1] == [Origin.NEGATIVE]
    assert len(selected) == 7 and all(window.read().any() for window in selected)
