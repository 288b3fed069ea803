"""Pipelines run to their tables through the real store, with stubs for the stages."""

import csv
import inspect
import json

import pytest

from fsodkit.artifacts.schemas.model_card import CARD_FILE, ModelCard
from fsodkit.errors import FsodkitError
from fsodkit.evaluation.overlap import BOX_OVERLAP
from fsodkit.formats.spreadsheet import unescape_formula
from fsodkit.pipeline import report
from fsodkit.pipeline.stages import STAGES, Stage
from fsodkit.report.evaluation import write_evaluation
from fsodkit.scenes.input_spec import InputSpec
from fsodkit.settings.evaluate import EvaluateSettings
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances
from tests.pages import read_page
from tests.stub_detector import write_scene

SMALL = ("--set", "matrix.split=1", "--set", "matrix.shots=3")
KINDS = {"data": "splits", "model": "model", "evaluation": "evaluation"}


@pytest.fixture
def built(monkeypatch, tmp_path):
    """The stages built. Novel AP50 is 40 + 2 per shot + 1 per seed, -10 for TFA and +5 after ttl."""
    names = []
    (tmp_path / "data").mkdir()
    scene = Image("a", str(write_scene(tmp_path / "a.tif", (60, 60), [])), 60, 60)
    ground_truth = Dataset(
        (scene,),
        ("a.b_c",),
        Instances.from_boxes([(0, 0, 9, 9), (20, 0, 29, 9), (40, 0, 49, 9), (0, 20, 9, 29)]),
    )

    def scores(folder, novel_ap50):
        settings = EvaluateSettings(protocol="voc07", unit="scene", min_score=0.5)
        summary = write_evaluation(
            folder, ground_truth.instances[:2], ground_truth, settings, BOX_OVERLAP, InputSpec()
        )
        metrics = summary["metrics"]
        for group, ap50 in (("all", None), ("base", 0.8), ("novel", novel_ap50)):
            metrics[group]["ap50"] = ap50
        metrics["classes"]["a.b_c"]["ap50"] = 0.5
        return summary

    def create_stub(stage):
        def call(*, settings, workspace, force, **arguments):
            inputs = {name: arguments[name] for name in stage.input_names}

            def build(draft):
                if stage.name == "ttl" and (tmp_path / "fail").exists():
                    raise FsodkitError("Training diverged.")
                names.append(stage.name)
                score = inputs["model"].manifest.summary["score"] if "model" in inputs else 0
                if stage.name == "finetune":
                    score = 40 + 2 * settings.shots + settings.seed - 10 * (settings.method == "tfa")
                score += 5 * (stage.name == "ttl")
                card = ModelCard(
                    detector={}, classes=(), object_px=1, largest_px=1, learned_from_test=stage.name == "ttl"
                )
                (draft.path / CARD_FILE).write_text(card.model_dump_json())
                summary = scores(draft.path, score / 100) if stage.name == "evaluate" else {}
                return summary | {"score": score, "seconds_per_step": 0.25, "windows_per_second": 12}

            return workspace.produce(
                KINDS[stage.output_name],
                stage=stage.name,
                revision=1,
                settings=settings,
                build=build,
                inputs=inputs,
                force=force,
            )

        return call

    monkeypatch.setattr(Stage, "function", property(create_stub))
    return names


def cells(results):
    lines = (results / "table.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip() for cell in line[2:-2].split(" | ")] for line in lines if line.startswith("|")]
    return [rows[0], *rows[2:]]


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_real_stage_accepts_the_arguments_of_a_pipeline(stage):
    passed = {*stage.input_names, *stage.files, *stage.file_lists, "settings", "workspace", "force"}
    passed |= {"device"} if stage.uses_device and not stage.is_training else set()
    inspect.signature(stage.function).bind(**dict.fromkeys(passed))


def test_table_has_mean_and_deviation_and_marks_ttl(cli, pipeline, built):
    result = cli("run", pipeline(), "--set", "matrix.split=2", "--set", 'table.metrics=["novel.ap50"]')
    assert cells(result.path) == [
        ["Split", "Method", "Novel AP50, 3-shot", "Novel AP50, 10-shot"],
        ["2", "TFA", "37.0 ± 1.0", "51.0 ± 1.0"],
        ["2", "Ours", "47.0 ± 1.0", "61.0 ± 1.0"],
        ["2", "+ TTL †", "52.0 ± 1.0", "66.0 ± 1.0"],
    ]
    assert "of 3 runs. † Learned from the test images" in result.stderr
    assert (
        r"2 & + TTL $^\dagger$ & 52.0 $\pm$ 1.0 & 66.0 $\pm$ 1.0 \\"
        in (result.path / "table.tex").read_text()
    )
    *_, last = csv.DictReader((result.path / "table.csv").read_text().splitlines())
    assert (last["variant"], last["shots"], last["learned_from_test"], last["runs"]) == (
        "'+ TTL",
        "10",
        "true",
        "3",
    )
    assert [float(last[f"novel.ap50.{part}"]) for part in ("mean", "std")] == pytest.approx([0.66, 0.01])
    first = json.loads((result.path / "runs.json").read_text())[0]
    assert (first["figures"], first["model"], first["evaluation"]) == (
        {"novel.ap50": 0.36},
        "model:v2",
        "evaluation:v1",
    )


def test_timing_per_class_and_missing_metrics(cli, pipeline, built):
    table = '[table]\nmetrics = ["all.ap50", "classes.a.b_c.ap50"]\n'
    table += 'timing = ["seconds_per_step", "tiles_per_second"]'
    results = cli("run", pipeline(table), *SMALL, "--set", "matrix.seed=0", "--variant", "TFA").path
    header, row = cells(results)
    assert header[3:] == [r"a.b\_c AP50, 3-shot", "Seconds a step, 3-shot", "Tiles a second, 3-shot"]
    assert row == ["1", "TFA", "n/a", "50.0", "0.250", "12.0"]


def test_interrupted_run_resumes_and_a_finished_run_is_reused(cli, pipeline, built, tmp_path):
    args = ("run", pipeline(), *SMALL, "--set", "matrix.seed=0", "--json", "--quiet")
    (tmp_path / "fail").touch()
    failed = cli(*args)
    assert failed.exit_code == 1
    assert failed.stderr == "Error: Step 7/8, ttl (+ TTL, split=1, shots=3, seed=0): Training diverged.\n"
    (tmp_path / "fail").unlink()
    assert [cli(*args).json["reused"] for _ in range(2)] == [False, True]
    once = ["prepare-splits", "base-train", "finetune", "evaluate", "finetune", "evaluate", "ttl", "evaluate"]
    assert built == once
    assert cli(*args, "--force").json["id"] == "results:v2"
    assert built == once * 2


def test_seed_independent_variant_shows_no_deviation(cli, pipeline, built):
    path = pipeline(old='method = "tfa"', new="seed = 0")
    assert [row[2] for row in cells(cli("run", path, *SMALL).path)[1:3]] == ["46.0", "47.0 ± 1.0"]


def test_missing_path_is_reported_before_training(cli, pipeline, built):
    result = cli("run", pipeline(), "--set", "finetune.shot_list=lists/{shots}.txt")
    assert (result.exit_code, built) == (2, [])
    assert "lists/3.txt and 1 more" in result.stderr


def test_report_has_the_table_and_the_runs_of_each_cell(cli, pipeline, built):
    result = cli("run", pipeline(), *SMALL)
    assert f"Report: {result.path / 'report.html'}" in result.stderr
    page = read_page(result.path / "report.html")
    assert page.rows[:4] == cells(result.path)
    assert [row for row in page.rows if row[0].startswith("seed=")][:2] == [
        ["seed=0", "36.0", "80.0", "model:v2", "evaluation:v1"],
        ["seed=1", "37.0", "80.0", "model:v5", "evaluation:v4"],
    ]
    linked = (result.path / page.get_attributes("a", "href")[1]).resolve()
    assert linked == result.path.parents[1] / "evaluation" / "v4" / "report.html"
    assert page.text.count("Error types") == 3
    assert "model: model:v2 (finetune)" in page.text
    assert len(page.get_attributes("img", "src")) == 3 * 4


def test_report_size_is_bounded_for_a_large_table(cli, pipeline, built, monkeypatch):
    monkeypatch.setattr(report, "MAX_DETAILS", 2)
    monkeypatch.setattr(report, "MAX_CROPS", 10)
    page = read_page(cli("run", pipeline(), *SMALL, "--set", "matrix.seed=0").path / "report.html")
    assert (page.text.count("Error types"), page.text.count("True positives 1 of 2")) == (2, 2)
    assert (len(page.get_attributes("img", "src")), len(page.get_attributes("a", "href"))) == (4, 3)


def test_names_are_escaped(cli, pipeline, built):
    name = "=[/b]|<i>_50% & \\x--`"
    more = f"[variants.'{name}']\n[table]\ntitle = '</title><i>'"
    result = cli("run", pipeline(more), *SMALL, "--set", "matrix.seed=0", "--variant", name)
    assert cells(result.path)[1][1] == r"=\[/b\]\|\<i\>\_50% \& \\x--\`"
    latex = r"={[}/b{]}\textbar{}\textless{}i\textgreater{}\_50\% \& \textbackslash{}x-{}-\textasciigrave{}"
    assert latex in (result.path / "table.tex").read_text()
    cell = next(csv.DictReader((result.path / "table.csv").read_text().splitlines()))["variant"]
    assert (cell, unescape_formula(cell)) == (f"'{name}", name)
    page = read_page(result.path / "report.html")
    assert (page.rows[1][1], page.text.count("</title><i>")) == (name, 2)
