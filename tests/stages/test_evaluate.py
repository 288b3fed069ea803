import json
from pathlib import Path

import pytest
from rasterio.transform import Affine

from fsodkit.artifacts.schemas.detections import write_detections
from fsodkit.artifacts.schemas.tiles import read_tiles
from fsodkit.artifacts.store import Workspace
from fsodkit.stages.inputs import resolve_data
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
from tests.stub_detector import CLASSES, NORTH_UP, StubDetector, make_model, use_detector, write_scene

HEADER = "image_path,xmin,ymin,xmax,ymax,label\n"
# The test scene has a detected ship, an undetected ship, a tank, and a higher-scoring false-positive tank.
SCENE_OBJECTS = [(10, 10, 40, 30, 0, 90), (90, 50, 130, 90, 1, 30), (150, 10, 170, 30, 1, 60)]
TEST_LABELS = "b.tif,10,10,40,30,Ship\nb.tif,10,60,40,80,Ship\nb.tif,90,50,130,90,Storage_Tank\n"
AP50 = {"Ship": 0.5, "Storage_Tank": 0.5}


@pytest.fixture
def splits(cli):
    write_scene("a.tif", (200, 100), [], Affine.translation(5000, 0) @ NORTH_UP)
    write_scene("b.tif", (200, 100), SCENE_OBJECTS)
    Path("labels.csv").write_text(f"{HEADER}a.tif,0,0,9,9,Ship\na.tif,20,0,29,9,Storage_Tank\n{TEST_LABELS}")
    Path("truth.csv").write_text(HEADER + TEST_LABELS)
    Path("test.txt").write_text("b.tif\n")
    labels = ("--labels", "labels.csv", "--novel", "storage tank", "--test-list", "test.txt")
    return cli("prepare-splits", "a.tif", "b.tif", *labels).path


@pytest.fixture
def detector(splits, monkeypatch):
    make_model(splits, novel=CLASSES[1:])
    return use_detector(monkeypatch, StubDetector())


def run_evaluate(cli, *arguments):
    return cli("evaluate", "--json", *arguments).json["metrics"]


def get_class_ap50(metrics):
    return {name: class_metrics["ap50"] for name, class_metrics in metrics["classes"].items()}


def write_coco(path, boxes, image_id=0, category_ids=(0, 7)):
    """Write a COCO file with no `info`, no image size and ids from 0. All `boxes` have the first class."""
    categories = [{"id": id, "name": name} for id, name in zip(category_ids, CLASSES, strict=True)]
    rows = [
        {"id": i, "image_id": image_id, "category_id": category_ids[0], "bbox": box}
        for i, box in enumerate(boxes)
    ]
    images = [{"id": image_id, "file_name": "b.tif"}]
    Path(path).write_text(json.dumps({"images": images, "categories": categories, "annotations": rows}))
    return rows


def test_a_model_is_scored_on_its_own_test_scenes(cli, detector):
    result = cli("evaluate", "--protocol", "voc12", "--json")
    metrics = result.json["metrics"]
    assert (metrics["protocol"], metrics["unit"], get_class_ap50(metrics)) == ("voc12", "scene", AP50)
    assert [metrics["base"][key] for key in ("precision", "recall", "proposal_recall")] == [1, 0.5, 0.5]
    assert [metrics["novel"][key] for key in ("f1", "best_f1_score", "proposal_recall")] == [0, 0.3, 1]
    assert "Storage_Tank (novel)" in result.stderr
    assert json.loads(Path(result.json["artifact"], "metrics.json").read_text()) == metrics


def test_other_protocols_and_predict_share_one_set_of_detections(cli, detector):
    assert run_evaluate(cli, "--protocol", "voc07")["base"]["ap50"] == pytest.approx(6 / 11)
    assert run_evaluate(cli)["base"]["ap50"] == pytest.approx(51 / 101)
    assert cli("predict", "b.tif", "--json").json["reused"]
    assert len(detector.sizes) == 1


@pytest.mark.parametrize(
    "name", ["detections.csv", "detections.json", "detections.gpkg", "detections.geojson"]
)
def test_exported_detections_score_the_same_as_the_model(cli, detector, name):
    cli("predict", "b.tif", "--min-score", 0, "-o", name)
    images = ("--images", "b.tif") if name.startswith("detections.g") else ()
    metrics = run_evaluate(
        cli, "--detections", name, "--truth", "truth.csv", "--novel", "storage-tank", *images
    )
    for group, expected in run_evaluate(cli).items():
        if group in ("all", "base", "novel"):
            assert metrics[group] == expected | {"proposal_recall": None}


def test_with_images_a_box_past_the_edge_still_matches_itself(cli, splits, tmp_path):
    (tmp_path / "edge.csv").write_text("image,xmin,ymin,xmax,ymax,label\nb.tif,-60,0,20,20,ship\n")
    files = ("--detections", "edge.csv", "--truth", "edge.csv")
    assert run_evaluate(cli, *files, "--images", "b.tif")["all"]["ap50"] == 1


def test_base_model_is_scored_on_its_classes_by_name(cli, splits, monkeypatch):
    class SwappedLabelDetector(StubDetector):
        def predict_image(self, image):
            prediction = super().predict_image(image)
            prediction.detections.labels[:] = 1 - prediction.detections.labels
            return prediction

    make_model(splits, classes=("harbor", "ship"))
    use_detector(monkeypatch, SwappedLabelDetector())
    metrics = run_evaluate(cli, "--protocol", "voc12")
    assert (get_class_ap50(metrics), metrics["novel"]["ap50"]) == ({"Ship": 0.5}, None)
    result = cli("evaluate", "--fail-under", "novel.ap50=0.1")
    assert (result.exit_code, "could not be measured" in result.stderr) == (3, True)


@pytest.mark.parametrize(("protocol", "tank_count"), [("voc12", 1), ("isaid", 2)])
def test_truncated_boxes_are_scored_only_by_isaid(cli, detector, protocol, tank_count):
    grid = ("--set", "tile.size=100", "--set", "tile.overlap=0")
    metrics = run_evaluate(cli, "--unit", "tile", "--protocol", protocol, *grid)
    assert (metrics["unit"], detector.sizes) == ("tile", [(100, 100)] * 2)
    assert (metrics["novel"]["objects"], metrics["novel"]["proposal_recall"]) == (tank_count, 1)


def test_a_sample_is_predicted_and_scored_instead_of_every_tile(cli, detector):
    grid = ("--set", "tile.size=100", "--set", "tile.overlap=0")
    result = cli("evaluate", "--unit", "tile", *grid, "--set", "sample_fraction=0.5")
    assert (result.exit_code, detector.sizes) == (0, [(100, 100)])
    assert "a sample of 1 of the 2 test images" in result.stderr and " on 1 tile" in result.stderr


def test_scoring_by_tile_cuts_only_the_test_scenes_and_is_not_the_default_data(cli, splits, detector):
    run_evaluate(cli, "--unit", "tile")
    assert [tile.scene for tile in read_tiles(Path("fsodkit-workspace/tiles/v1")).images] == ["b"]
    assert resolve_data(Workspace.open(None), None).id == "splits:v1"


def test_streaming_model_is_scored_on_detections_made_before_each_update(cli, splits, detector):
    scene = Image("b", str(Path("b.tif").absolute()), 200, 100)
    detections = Dataset((scene,), CLASSES, Instances.from_boxes([90, 50, 130, 90], labels=1, scores=0.8))
    make_model(
        splits,
        lambda directory: write_detections(directory / "stream.npz", detections),
        learned_from_test=True,
    )
    result = cli("evaluate", "--json")
    assert (get_class_ap50(result.json["metrics"]), detector.sizes) == ({"Ship": 0, "Storage_Tank": 1}, [])
    assert "learned from the test images" in result.stderr


@pytest.mark.parametrize(
    ("gate", "code", "message"),
    [
        ("novel.ap50=0.5", 0, ""),
        ("novel.ap50=0.51", 3, "novel.ap50 is 0.5, under 0.51"),
        ("classes.ship.recall=0.9", 3, "recall is 0.5"),
        ("classes.boat.ap50=0.1", 2, "no class 'boat'"),
        ("novel.ap50=80", 2, "write 0.8"),
        ("novel.ap50=nan", 2, "fractions"),
        ("novel.map=0.5", 2, "ap50"),
    ],
)
def test_fail_under(cli, detector, gate, code, message):
    result = cli("evaluate", "--protocol", "voc12", "--fail-under", "all.ap=0", "--fail-under", gate)
    assert result.exit_code == code
    assert message in result.stderr
    assert code == 2 or Path(result.stdout.strip(), "curves.json").exists()


def test_changed_test_scene_or_missing_lineage_is_rejected(cli, detector):
    write_scene("b.tif", (200, 100), [])
    changed = cli("evaluate")
    assert "b.tif" in changed.stderr
    make_model()
    without_lineage = cli("evaluate")
    assert "has no test set" in without_lineage.stderr
    assert (changed.exit_code, without_lineage.exit_code) == (2, 2)


@pytest.mark.parametrize("engine", ["hotcoco", "pycocotools"])
def test_coco_api_example_gives_its_published_metrics(cli, real_data, engine):
    directory = real_data / "coco-eval"
    files = (
        "--detections",
        directory / "instances_val2014_fakebbox100_results.json",
        "--truth",
        directory / "instances_val2014_100.json",
    )
    metrics = run_evaluate(cli, *files, "--protocol", "coco", "--engine", engine)["all"]
    assert [round(metrics[key], 3) for key in ("ap", "ap50", "ap75")] == [0.505, 0.697, 0.573]


def test_ground_truth_scores_1_against_itself_with_zero_based_ids_and_1600_objects(cli):
    write_coco("truth.json", [[12 * (i % 40), 12 * (i // 40), 10, 10] for i in range(1600)])
    metrics = run_evaluate(cli, "--detections", "truth.json", "--truth", "truth.json")
    assert (metrics["protocol"], metrics["all"]["ap"], metrics["all"]["f1"]) == ("coco-uncapped", 1, 1)


@pytest.mark.parametrize("image_id", [0, "tile-9"])
def test_pycocotools_accepts_id_0_string_ids_and_missing_info(cli, image_id):
    Path("detections.json").write_text(json.dumps(write_coco("truth.json", [[0, 0, 10, 10]], image_id)))
    files = ("--detections", "detections.json", "--truth", "truth.json")
    assert run_evaluate(cli, *files, "--engine", "pycocotools")["all"]["ap"] == 1


def test_files_that_number_their_classes_and_images_differently_match_by_name(cli):
    write_coco("detections.json", [[0, 0, 10, 10]], image_id=5, category_ids=(7, 0))
    write_coco("truth.json", [[0, 0, 10, 10]])
    assert get_class_ap50(run_evaluate(cli, "--detections", "detections.json", "--truth", "truth.json")) == {
        "ship": 1,
        "storage tank": None,
    }


@pytest.mark.parametrize(("name", "text"), [("detections.json", "[]"), ("detections.csv", HEADER)])
def test_an_empty_file_of_detections_scores_zero(cli, name, text):
    Path(name).write_text(text)
    write_coco("truth.json", [[0, 0, 10, 10]])
    assert run_evaluate(cli, "--detections", name, "--truth", "truth.json")["all"]["ap"] == 0


def test_detections_in_image_absent_from_csv_are_false_positives(cli):
    Path("truth.csv").write_text(f"{HEADER}b.tif,0,0,9,9,ship\n")
    Path("detections.csv").write_text(f"{HEADER}/data/b.tif,0,0,9,9,ship\n/data/sea.tif,0,0,9,9,ship\n")
    metrics = run_evaluate(cli, "--detections", "detections.csv", "--truth", "truth.csv")["all"]
    assert (metrics["precision"], metrics["recall"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("row", "arguments", "message"),
    [
        ("other.tif,0,0,9,9,ship", "--truth truth.json", "has no such image"),
        ("b.tif,0,0,9,9,boat", "--truth truth.json", "has the classes 'boat'"),
        ("b.tif,0,0,9,9,ship", "--truth truth.json --novel boat", "no class 'boat'"),
        ("b.tif,0,0,9,9,ship", "--truth truth.json --protocol voc", "voc07"),
        ("b.tif,0,0,9,9,ship", "", "both --detections and --truth"),
        ("b.tif,0,0,9,9,ship", "--truth absent.json", "absent.json"),
        ("", "--truth detections.csv", "holds no object"),
    ],
)
def test_incompatible_files_are_rejected(cli, row, arguments, message):
    write_coco("truth.json", [[0, 0, 10, 10]])
    Path("detections.csv").write_text(f"{HEADER}{row}\n")
    result = cli("evaluate", "--detections", "detections.csv", *arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("second_path", "recall", "warned"),
    [
        ("scenes\\a.tif", 1, False),
        ("./scenes/a.tif", 1, False),
        ("A.TIF", 0.5, True),
        ("b/a.tif", 0.5, False),
    ],
)
def test_equivalent_image_paths_are_merged_and_ambiguous_ones_warn(cli, second_path, recall, warned):
    rows = "image,label,xmin,ymin,xmax,ymax\nscenes/a.tif,ship,0,0,9,9\n{},ship,20,20,29,29\n"
    Path("truth.csv").write_text(rows.format(second_path))
    Path("detections.csv").write_text(rows.format("scenes/a.tif"))
    result = cli("evaluate", "--detections", "detections.csv", "--truth", "truth.csv", "--json")
    assert json.loads(result.stdout)["metrics"]["all"]["recall"] == recall
    assert ("may mean one image" in result.stderr) == warned


def test_scores_in_percent_keep_their_ap_and_are_warned_of(cli):
    header = "image,label,score,xmin,ymin,xmax,ymax\n"
    Path("truth.csv").write_text(header + "a.tif,ship,1,0,0,9,9\n")
    Path("detections.csv").write_text(header + "a.tif,ship,95,0,0,9,9\na.tif,ship,3,20,20,29,29\n")
    result = cli("evaluate", "--detections", "detections.csv", "--truth", "truth.csv", "--json")
    assert json.loads(result.stdout)["metrics"]["all"]["ap50"] == pytest.approx(1)
    assert "Scores in detections.csv go up to 95" in result.stderr


def test_images_with_the_same_file_name_are_not_matched(cli):
    files = ("--detections", "detections.csv", "--truth", "truth.csv")
    Path("detections.csv").write_text(f"{HEADER}north/a.tif,0,0,9,9,ship\nsouth/a.tif,20,0,29,9,ship\n")
    Path("truth.csv").write_text(f"{HEADER}north/a.tif,0,0,9,9,ship\nnorth/a.tif,20,0,29,9,ship\n")
    metrics = run_evaluate(cli, *files)["all"]
    assert (metrics["precision"], metrics["recall"]) == (0.5, 0.5)
    Path("truth.csv").write_text(f"{HEADER}a.tif,0,0,9,9,ship\n")
    assert "could be either 'north/a.tif' or 'south/a.tif'" in cli("evaluate", *files).stderr


@pytest.mark.parametrize(("truth_id_type", "result_id_type"), [(int, float), (float, int), (str, float)])
def test_ids_match_across_int_float_and_string(cli, truth_id_type, result_id_type):
    (row,) = write_coco("truth.json", [[0, 0, 10, 10]], truth_id_type(3), (truth_id_type(1), 7))
    row |= {"image_id": result_id_type(3), "category_id": result_id_type(1)}
    Path("detections.json").write_text(json.dumps([row]))
    assert (
        get_class_ap50(run_evaluate(cli, "--detections", "detections.json", "--truth", "truth.json"))["ship"]
        == 1
    )


@pytest.mark.parametrize(
    ("flags", "classes", "novel"),
    [
        ("--novel a --novel b", "a b c", 2),
        ("--novel a,b,", "a b c", 2),
        ("--label-field none --novel object", "object", 3),
    ],
)
def test_class_selection_flags(cli, flags, classes, novel):
    Path("truth.csv").write_text(HEADER + "".join(f"a.tif,0,0,9,9,{name}\n" for name in "abc"))
    Path("detections.csv").write_text(f"{HEADER}a.tif,0,0,9,9,a\n")
    metrics = run_evaluate(cli, "--detections", "detections.csv", "--truth", "truth.csv", *flags.split())
    assert (list(metrics["classes"]), metrics["novel"]["objects"]) == (classes.split(), novel)
