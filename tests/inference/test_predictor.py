import numpy as np
import pytest
from rasterio.transform import Affine

from fsodkit.artifacts.schemas.model_card import ModelCard
from fsodkit.errors import InputError
from fsodkit.inference.planning import compute_overlap, compute_scale
from fsodkit.inference.predictor import Predictor
from fsodkit.scenes.reader import Scene
from fsodkit.settings.detector import DetectorSettings
from fsodkit.settings.predict import ScanSettings
from tests.stub_detector import FixedDetector, StubDetector, write_scene


def make_card(**fields):
    return ModelCard(
        detector=DetectorSettings(), classes=("ship",), **{"object_px": 20, "largest_px": 40} | fields
    )


def predict_scene(path, detector, scale=1, window=256, overlap=64):
    with Scene(path) as scene:
        return Predictor(
            detector, make_card(), ScanSettings(scale=scale, window=window, overlap=overlap)
        ).predict(scene)


@pytest.mark.parametrize("window", [128, 200, 333, 1280])
def test_detections_are_independent_of_window_size(tmp_path, window):
    objects = [
        (30, 100, 480, 290, 1, 90),
        (190, 20, 230, 60, 0, 80),
        (230, 20, 270, 60, 0, 70),
        (590, 0, 600, 5, 0, 5),
    ]
    detections = predict_scene(
        write_scene(tmp_path / "a.tif", (600, 300), objects), StubDetector(), window=window
    ).detections
    assert np.c_[detections.boxes, detections.labels, (100 * detections.scores).round()].tolist() == list(
        map(list, objects)
    )


def test_boxes_mostly_on_nodata_are_dropped_and_those_touching_it_are_kept(tmp_path):
    boxes = np.float32([(10, 10, 40, 40), (70, 10, 110, 40), (90, 50, 130, 80)])
    prediction = predict_scene(
        write_scene(tmp_path / "a.tif", (200, 100), [], border_px=100), FixedDetector(boxes, [0.9, 0.8, 0.7])
    )
    assert prediction.detections.boxes.tolist() == [[90, 50, 130, 80]]


def test_nodata_windows_are_skipped(tmp_path):
    detector = StubDetector()
    prediction = predict_scene(
        write_scene(tmp_path / "a.tif", (640, 100), [(500, 10, 520, 30, 0, 90)], border_px=460), detector
    )
    assert detector.sizes == [(256, 100)]
    assert prediction.detections.boxes.tolist() == prediction.proposals.tolist() == [[500, 10, 520, 30]]


def test_boxes_are_in_scene_pixels_and_clipped_to_scene(tmp_path):
    boxes = np.float32([(20, 40, 60, 80), (180, 90, 230, 130)])
    detector = FixedDetector(boxes, [0.9, 0.8])
    prediction = predict_scene(write_scene(tmp_path / "a.tif", (100, 50), []), detector, scale=2)
    assert detector.sizes == [(200, 100)]
    assert prediction.detections.boxes.tolist() == [[10, 20, 30, 40], [90, 45, 100, 50]]


@pytest.mark.parametrize(
    ("crs", "transform", "scale"),
    [
        ("EPSG:32631", Affine(0.51, 0, 500_000, 0, -0.51, 5e6), 1.5),  # too close to resample
        ("EPSG:32631", Affine(1, 0, 500_000, 0, -1, 5e6), 3),
        ("EPSG:3857", Affine(2, 0, 0, 0, -2, 8_399_738), 3),  # at 60° north its metre is half a metre
        ("EPSG:2263", Affine(3.28084, 0, 1e6, 0, -3.28084, 2e5), 3),  # feet
        ("EPSG:4326", Affine(9.013e-6, 0, 10, 0, -9.013e-6, 0), 3),
        (None, Affine(1, 0, 500_000, 0, -1, 5e6), 1.5),
    ],
)
def test_scale_is_computed_from_ground_resolution(tmp_path, crs, transform, scale):
    with Scene(write_scene(tmp_path / "a.tif", (50, 50), [], transform, crs)) as scene:
        assert compute_scale(make_card(resolution_m=0.5, scale=1.5), scene) == pytest.approx(scale, rel=0.005)


@pytest.mark.parametrize(
    ("resolution_m", "cause"), [(10, "span 1 px"), (0.01, "larger than the whole scene")]
)
def test_incompatible_resolution_is_rejected(tmp_path, resolution_m, cause):
    path = write_scene(
        tmp_path / "a.tif", (50, 50), [], Affine(resolution_m, 0, 500_000, 0, -resolution_m, 5e6)
    )
    with (
        Scene(path) as scene,
        pytest.raises(InputError, match=f"{resolution_m} m .* 0.5 m.*{cause}.*--scale"),
    ):
        compute_scale(make_card(resolution_m=0.5), scene)


def test_overlap_follows_largest_object_size_within_limits():
    assert [compute_overlap(make_card(largest_px=size_px), ScanSettings()) for size_px in (10, 200, 900)] == [
        96,
        216,
        320,
    ]


@pytest.mark.parametrize(("size", "scale"), [((100, 120), 8), ((100, 400), 1333.33 / 400)])
def test_photographs_are_resized_by_their_short_side(tmp_path, size, scale):
    card = make_card().model_copy(update={"detector": DetectorSettings(short_side=800)})
    with Scene(write_scene(tmp_path / "a.tif", size, [], Affine.scale(2), None)) as scene:
        assert compute_scale(card, scene) == pytest.approx(scale, rel=1e-4)
