"""An addition to ST-FSOD: finding the training images that probably hold unlabelled novel objects.

Objects occur in groups, and in the company of certain other classes, as ships do beside harbours. Taken for
background, the many that nobody labelled would outweigh the shots.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fsodkit.training.images import LabelledImage

_MIN_COOCCURRENCE = 0.25
"""The fraction of a novel class's images that must hold a base class for the two to be associated."""
_MAX_MARKED_FRACTION = 0.8
"""Of the images with a base object. The rest are the only source of background."""


def mark_partial_images(images: Sequence[LabelledImage], base_class_count: int) -> list[LabelledImage]:
    """Return `images`, marked as partially labelled if they hold a shot or a class associated with one."""
    labels = [image.instances.labels for image in images]
    class_count = max([base_class_count, *(part.max(initial=0) + 1 for part in labels)])
    has_class = np.zeros((len(images), class_count), bool)
    for row, image_labels in zip(has_class, labels, strict=True):
        row[image_labels] = True
    has_base, has_novel = np.hsplit(has_class, [base_class_count])
    cooccurrence = ((has_novel / has_novel.sum(0).clip(1)).T @ has_base).max(0, initial=0)
    is_marked = has_novel.any(1)
    is_background = has_base.any(1)
    for label in np.argsort(-cooccurrence)[: (cooccurrence >= _MIN_COOCCURRENCE).sum()]:
        extended = is_marked | has_base[:, label]
        if extended[is_background].mean() <= _MAX_MARKED_FRACTION:
            is_marked = extended
    return [
        replace(image, partially_labelled=marked)
        for image, marked in zip(images, is_marked.tolist(), strict=True)
    ]
