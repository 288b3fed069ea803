"""Small scenes and label files for the tests of the label readers."""

import json
import warnings

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from PIL import Image
from rasterio import Affine

UTM = "EPSG:32633"
NORTH_UP = Affine(0.5, 0, 499_990, 0, -0.5, 15)
"""Puts 15° E, 0° N, which is 500,000 m E, 0 m N by the definition of the zone, at pixel 20, 30."""


def write(path, text):
    """Write a string as it is, or any other value as JSON, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((text if isinstance(text, str) else json.dumps(text)).encode())
    return path


def write_image(path, width=100, height=80):
    """Write a black RGB image with no georeference, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (width, height)).save(path)
    return path


def geotiff(path, transform=NORTH_UP, crs=UTM):
    """Write a one-band GeoTIFF of 100 × 80 px, and return `path`."""
    with rasterio.open(path, "w", "GTiff", 100, 80, 1, crs, transform, "uint8") as raster:
        raster.write(np.ones((1, 80, 100), np.uint8))
    return path


def layer(path, shapes, crs=UTM, table=None, **fields):
    """Write `shapes` as the vector layer `table`, with one value per feature in each of `fields`."""
    columns = []
    for values in fields.values():
        has_text = any(isinstance(value, str) for value in values)
        columns.append(np.array(values, object if has_text else None))
    geometry_types = {shape.geom_type for shape in shapes if shape}
    with warnings.catch_warnings(action="ignore"):
        pyogrio.raw.write(
            str(path),
            shapely.to_wkb(np.array(shapes, object)),
            columns,
            list(fields),
            geometry_type=geometry_types.pop() if len(geometry_types) == 1 else "Unknown",
            crs=crs,
            layer=table,
        )
    return path


def coco(*annotations, images=({"id": 1, "file_name": "a.png"},), categories=((1, "ship"),)):
    """Return a COCO document. Annotations default to image 1 and category 1."""
    return {
        "images": list(images),
        "categories": [{"id": id, "name": name} for id, name in categories],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation for annotation in annotations],
    }


def voc(*objects, size=(100, 80), filename="a.png"):
    """Return VOC XML. Each object is a class name, a 1-based box, and optional extra XML."""
    items = "".join(
        f"<object><name>{name}</name>{''.join(extra_xml)}<bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, (x0, y0, x1, y1), *extra_xml in objects
    )
    size_xml = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{size_xml}{items}</annotation>"


def rows(data):
    """Return (image id, class name, box) for each instance in the result of `read_labels`."""
    dataset = data.dataset
    boxes = dataset.instances
    return [
        (dataset.images[image].id, dataset.classes[label], box)
        for image, label, box in zip(
            boxes.image_indices, boxes.labels, boxes.boxes.round(2).tolist(), strict=True
        )
    ]
