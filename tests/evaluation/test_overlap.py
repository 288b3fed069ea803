"""Rotated IoU, mask IoU and centre distance, against shapely, pycocotools and hand-computed values."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shapely.affinity import rotate

from fsodkit.evaluation.metrics import evaluate_detections
from fsodkit.evaluation.overlap import OverlapMeasure
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
from fsodkit.structures.shapely_conversion import convert_from_shapely
from tests.stub_detector import NORTH_UP, UTM, write_scene

IMAGES = (Image("a", "a", 200, 200),)


def make_instances(shapes, **columns):
    shapes = np.array(shapes, object)
    return Instances.from_boxes(shapely.bounds(shapes), convert_from_shapely(shapes), **columns)


def compute_iou_matrix(geometry, first, second, images=IMAGES):
    matrix = np.zeros((len(first), len(second)))
    measure = OverlapMeasure(geometry, images)
    for rows, columns, iou, _ in measure.find_overlaps(make_instances(first), make_instances(second)):
        matrix[rows, columns] = iou
    return matrix


def test_rotated_iou_matches_shapely_for_every_pair():
    rng = np.random.default_rng(0)
    rectangles = [
        rotate(shapely.box(x, y, x + 40, y + 10), angle)
        for x, y, angle in rng.random((30, 3)) * (60, 60, 180)
    ]
    expected = [[(a & b).area / (a | b).area for b in rectangles[15:]] for a in rectangles[:15]]
    assert compute_iou_matrix("oriented", rectangles[:15], rectangles[15:]) == pytest.approx(
        np.array(expected)
    )


def test_rotated_iou_keeps_a_quadrilateral_and_encloses_other_polygons():
    square = shapely.box(0, 0, 10, 10)
    trapezoid = shapely.Polygon([(0, 0), (10, 0), (8, 10), (2, 10)])
    l_shape = square - shapely.box(5, 5, 10, 10)
    assert compute_iou_matrix("oriented", [square], [trapezoid, l_shape]).tolist() == [[0.8, 1]]


@pytest.mark.parametrize("protocol", ["voc07", "coco"])
def test_crossed_rectangles_match_as_boxes_and_not_as_oriented_boxes(protocol):
    rectangle = shapely.box(50, 95, 150, 105)
    ground_truth = Dataset(IMAGES, ("ship",), make_instances([rotate(rectangle, 45)]))
    detections = make_instances([rotate(rectangle, -45)])
    ap50 = [
        evaluate_detections(
            detections, ground_truth, protocol, min_score=0.5, measure=OverlapMeasure(geometry)
        ).metrics["all"]["ap50"]
        for geometry in ("box", "oriented")
    ]
    assert ap50 == [1, 0]


def test_mask_iou_excludes_holes_in_a_scene_too_large_for_one_mask():
    square = shapely.box(900_000, 900_000, 900_010, 900_010)
    ring = square - shapely.box(900_002, 900_003, 900_007, 900_007)
    images = (Image("a", "a", 10**6, 10**6),)
    assert compute_iou_matrix("polygon", [ring], [square], images).tolist() == [[0.8]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_mask_ap_equals_that_of_pycocotools(cli):
    rng = np.random.default_rng(0)

    def draw_ring(centre, radius):
        angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
        radii = radius * rng.uniform(0.85, 1.15, (9, 1))
        return (centre + radii * np.column_stack([np.cos(angles), np.sin(angles)])).round(2)

    def describe(ring, **fields):
        bbox = [*ring.min(0), *np.ptp(ring, axis=0)]
        return {"bbox": bbox, "segmentation": [ring.ravel().tolist()], **fields}

    annotations = []
    results = []
    for index in range(80):
        keys = {"image_id": index % 3 + 1, "category_id": index % 2 + 1}
        centre = rng.uniform(0, 120, 2)
        is_crowd = index % 20 == 0
        radius = 35 if is_crowd else rng.uniform(5, 15)
        annotation = describe(draw_ring(centre, radius), id=index + 1, iscrowd=int(is_crowd), area=1, **keys)
        if is_crowd or index % 7 == 0:
            (rle,) = coco_mask.frPyObjects(annotation["segmentation"], 120, 120)
            annotation["segmentation"] = rle | {"counts": rle["counts"].decode()}
        annotations.append(annotation)
        for _ in range(rng.integers(3)):
            ring = draw_ring(centre + rng.normal(0, 1.5, 2), min(radius, 15))
            results.append(describe(ring, score=round(rng.random(), 1), **keys))
    document = {
        "info": {},
        "images": [{"id": id, "file_name": f"{id}.png", "width": 120, "height": 120} for id in (1, 2, 3)],
        "categories": [{"id": 1, "name": "ship"}, {"id": 2, "name": "tank"}],
        "annotations": annotations,
    }
    Path("truth.json").write_text(json.dumps(document))
    Path("results.json").write_text(json.dumps(results))
    coco = COCO("truth.json")
    reference = COCOeval(coco, coco.loadRes("results.json"), "segm")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    files = ("--detections", "results.json", "--truth", "truth.json")
    result = cli("evaluate", *files, "--geometry", "polygon", "--protocol", "coco", "--json")
    metrics = result.json["metrics"]["all"]
    assert 0.05 < reference.stats[2] < reference.stats[1] < 0.9
    assert [metrics["ap"], metrics["ap50"], metrics["ap75"]] == pytest.approx(reference.stats[:3], abs=1e-9)
    assert "by mask IoU" in result.stderr


@pytest.fixture
def evaluate_points(cli):
    """Three 20 px detections, whose centres are 3, 8 and 15 px from three objects, with 0.5 m pixels."""
    write_scene("a.tif", (300, 100), [])
    rows = (
        f"a.tif,{x - 10},40,{x + 10},60,tree,{score}\n" for x, score in [(53, 0.9), (158, 0.8), (265, 0.7)]
    )
    Path("found.csv").write_text("image,xmin,ymin,xmax,ymax,label,score\n" + "".join(rows))
    centres = (50, 150, 250)
    Path("points.csv").write_text("image,x,y,label\n" + "".join(f"a.tif,{x},50,tree\n" for x in centres))
    boxes = (f"a.tif,{x - 4},46,{x + 4},54,tree\n" for x in centres)
    Path("boxes.csv").write_text("image,xmin,ymin,xmax,ymax,label\n" + "".join(boxes))
    features = [
        {
            "type": "Feature",
            "properties": {},
            "geometry": {"type": "Point", "coordinates": NORTH_UP @ (x, 50)},
        }
        for x in centres
    ]
    crs = {"type": "name", "properties": {"name": UTM}}
    Path("points.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "crs": crs, "features": features})
    )
    return lambda truth, *flags: cli(
        "evaluate", "--detections", "found.csv", "--truth", truth, "--geometry", "point", "--json", *flags
    )


@pytest.mark.parametrize(
    ("truth", "flags", "max_distance", "match_count"),
    [
        ("boxes.csv", (), None, 1),
        ("points.csv", (), "10px", 2),
        ("points.csv", ("--max-distance", 2), "2px", 0),
        ("points.geojson", ("--max-distance", "8 M", "--images", "a.tif"), "8m", 3),
    ],
)
def test_points_match_within_the_max_distance(evaluate_points, truth, flags, max_distance, match_count):
    metrics = evaluate_points(truth, *flags).json["metrics"]
    assert metrics["max_distance"] == max_distance
    assert metrics["all"]["recall"] == metrics["all"]["precision"] == match_count / 3
    assert metrics["all"]["ap50"] == pytest.approx(match_count / 3, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--max-distance", "6 feet"), "such as 6m or 10px"),
        (("--max-distance", "6m", "--geometry", "box"), "only to --geometry point"),
        (("--geometry", "circle"), "'oriented'"),
    ],
)
def test_invalid_point_options_are_refused(evaluate_points, flags, message):
    result = evaluate_points("points.csv", *flags)
    assert result.exit_code == 2 and message in " ".join(result.stderr.split())
