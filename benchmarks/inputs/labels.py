"""Generated label files, with blank images where the format requires them."""

import io
import json
from pathlib import Path

import numpy as np
import pyogrio.raw
import shapely
from PIL import Image

from benchmarks.inputs.imagery import CRS, GRID
from fsodkit.scenes.georeference import WGS84, reproject

CLASS_COUNT = 15


def _encode_blank_image(size_px: int, format: str) -> bytes:
    encoded = io.BytesIO()
    Image.new("RGB", (size_px, size_px)).save(encoded, format)
    return encoded.getvalue()


def write_xml_files(directory: Path, count: int) -> None:
    """Write `count` DIOR-style XML files of eight objects, each with an 800 px JPEG."""
    jpeg = _encode_blank_image(800, "JPEG")
    objects = "".join(
        f"<object><name>class {n}</name><bndbox><xmin>{n * 90 + 1}</xmin><ymin>5</ymin>"
        f"<xmax>{n * 90 + 60}</xmax><ymax>70</ymax></bndbox></object>"
        for n in range(8)
    )
    text = f"<annotation><size><width>800</width><height>800</height></size>{objects}</annotation>"
    for index in range(count):
        (directory / f"{index:05}.jpg").write_bytes(jpeg)
        (directory / f"{index:05}.xml").write_text(text)


def write_polygons(directory: Path, count: int) -> None:
    """Write `count` COCO polygons of 80 vertices; 350,000 are about the size of iSAID's training file."""
    png = _encode_blank_image(4000, "PNG")
    images = [{"id": n, "file_name": f"P{n:04}.png"} for n in range(count // 250)]
    for image in images:
        (directory / image["file_name"]).write_bytes(png)
    angles = np.linspace(0, 2 * np.pi, 80, endpoint=False)
    ring = (30 + 30 * np.column_stack([np.cos(angles), np.sin(angles)])).round().astype(int)
    header = {"images": images, "categories": [{"id": n, "name": f"class {n}"} for n in range(CLASS_COUNT)]}
    with (directory / "labels.json").open("w") as file:
        file.write(json.dumps(header)[:-1] + ', "annotations": [')
        for n, corner in enumerate(np.random.default_rng(0).integers(0, 3900, (count, 2))):
            row = {"id": n, "image_id": n % len(images), "category_id": n % CLASS_COUNT, "area": 2827}
            row |= {"bbox": [*corner.tolist(), 60, 60], "segmentation": [(ring + corner).ravel().tolist()]}
            file.write("," * bool(n) + json.dumps(row))
        file.write("]}")


def write_scored_boxes(directory: Path, object_count: int, image_count: int) -> None:
    """Write COCO `ground_truth.json` and `detections.json`, with a jittered and a random box per object."""
    rng = np.random.default_rng(0)

    def draw_boxes() -> np.ndarray:
        return np.hstack([rng.uniform(0, 680, (object_count, 2)), rng.uniform(10, 120, (object_count, 2))])

    def build_rows(box: np.ndarray, **extra_columns: np.ndarray) -> list[dict[str, object]]:
        columns = {"image_id": image, "category_id": label, "bbox": box.round(2), **extra_columns}
        lists = (column.tolist() for column in columns.values())
        return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]

    image = rng.integers(1, image_count + 1, object_count)
    label = rng.integers(1, CLASS_COUNT + 1, object_count)
    box = draw_boxes()
    area = box[:, 2:].prod(1).round(2)
    is_crowd = np.zeros(object_count, int)
    ground_truth = {
        "info": {},
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": 800, "height": 800} for n in range(1, image_count + 1)
        ],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(1, CLASS_COUNT + 1)],
        "annotations": build_rows(box, id=np.arange(1, object_count + 1), area=area, iscrowd=is_crowd),
    }
    jittered_boxes = box + rng.uniform(-0.12, 0.12, box.shape) * np.tile(box[:, 2:], 2)
    detections = build_rows(jittered_boxes, score=rng.uniform(0.3, 1, object_count)) + build_rows(
        draw_boxes(), score=rng.uniform(0, 0.6, object_count)
    )
    (directory / "ground_truth.json").write_text(json.dumps(ground_truth))
    (directory / "detections.json").write_text(json.dumps(detections))


def write_rotated_rectangles(directory: Path, count: int, size_px: int) -> None:
    """Write `labels.gpkg`: `count` rectangles in WGS84 over a mosaic of `size_px` × `size_px`."""
    rng = np.random.default_rng(0)
    rotation_and_scale = np.exp(1j * rng.uniform(0, np.pi, (count, 1))) * rng.uniform(5, 15, (count, 1))
    centre = rng.uniform(40, size_px - 40, (count, 2)) @ [[1], [1j]]
    corners = (np.array([-2 - 1j, 2 - 1j, 2 + 1j, -2 + 1j]) * rotation_and_scale + centre).ravel()
    degrees = reproject(np.column_stack(GRID * (corners.real, corners.imag)), CRS, WGS84)
    shapes = shapely.to_wkb(shapely.polygons(degrees.reshape(-1, 4, 2)))
    names = rng.choice(["ship", "tank", "plane"], count).astype(object)
    pyogrio.raw.write(
        directory / "labels.gpkg", shapes, [names], ["label"], geometry_type="Polygon", crs=WGS84
    )
