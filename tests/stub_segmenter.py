"""A stub segmenter for point prompts."""

import numpy as np

from fsodkit.detector.segmenter import Masks

CELL_COUNT = 96


class StubSegmenter:
    """Each of a point's three masks is the pixels that equal it in one channel, within the crop around it."""

    def segment_points(self, images, points, image_indices, object_px):
        for index, (point, image_index) in enumerate(zip(points, image_indices, strict=True)):
            size = images.sizes[image_index]
            pixels = images.read(image_index, (0, 0, *size), tuple(size.tolist()))
            window = np.r_[point - 0.8 * object_px[index], point + 0.8 * object_px[index]]
            centres = np.linspace(window[:2], window[2:], 2 * CELL_COUNT + 1)[1::2]
            x, y = centres.astype(int).clip(0, size - 1).T
            is_inside = pixels[y[:, None], x] == pixels[int(point[1]), int(point[0])]
            logits = np.where(is_inside, 5, -5).astype(np.float32).transpose(2, 0, 1)
            yield Masks(np.array([index]), logits[None], window[None], np.ones((1, 3), np.float32))
