import re
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from fsodkit.pipeline.file import find_pipeline, list_bundled_pipelines, read_pipeline
from fsodkit.pipeline.plan import make_plan

ROOT = Path(__file__).parents[2]


def plan(path, *sets, **more):
    return make_plan(read_pipeline(path, sets), **more)


def counts(pipeline_plan):
    return Counter(step.stage.name for step in pipeline_plan.steps)


def test_shared_steps_are_planned_once(pipeline):
    pipeline_plan = plan(pipeline())
    assert len(pipeline_plan.runs) == 36
    assert counts(pipeline_plan) == {
        "prepare-splits": 2,
        "base-train": 2,
        "finetune": 24,
        "ttl": 12,
        "evaluate": 36,
    }


def test_a_variant_that_changes_an_early_stage_gets_its_own_later_steps(pipeline):
    pipeline_plan = plan(
        pipeline("[variants.Small]\ntile.size = 400"), "matrix.seed=0", "matrix.shots=3", "matrix.split=1"
    )
    small = pipeline_plan.runs[-1].steps
    assert counts(pipeline_plan) == {
        "prepare-splits": 1,
        "tile": 1,
        "base-train": 2,
        "finetune": 3,
        "ttl": 1,
        "evaluate": 4,
    }
    assert small["finetune"].inputs == {"data": small["tile"].number, "model": small["base-train"].number}


def test_matrix_values_are_substituted_in_settings_and_paths(pipeline):
    path = pipeline(old="[finetune]", new='[finetune]\nshot_list = "{data}/{shots}shot_seed{seed}"')
    last = plan(path, "paths.data=/sets/{split}").runs[-1].steps
    assert last["prepare-splits"].settings.preset == "nwpu-2"
    assert (last["finetune"].settings.shots, last["finetune"].settings.seed) == (10, 2)
    assert last["finetune"].files == {"shot_list": "/sets/2/10shot_seed2"}
    assert plan(path, "finetune.shot_list=").runs[-1].steps["finetune"].files == {}


def test_set_overrides_a_variant_which_overrides_when(pipeline):
    path = pipeline("finetune.steps = 7\n[when.shots.3]\nfinetune.steps = 30\nttl.steps = 4")

    def steps(*sets):
        runs = plan(path, "matrix.split=1", "matrix.seed=0", *sets).runs
        return [[run.steps[s].settings.steps for s in ("finetune", "ttl") if s in run.steps] for run in runs]

    assert steps() == [[30], [30], [7, 4], [None], [None], [7, None]]
    assert steps("finetune.steps=2", "ttl.steps=1") == [[2], [2], [2, 1]] * 2
    assert steps("finetune.steps=2", "ttl=true", "ttl.steps=1") == [[2, 1]] * 6


def test_a_variant_can_drop_ttl_or_the_base_model(pipeline):
    path = pipeline("[variants.Bare]\nttl = false\nbase-train = false\n[ttl]")
    runs = plan(path, variants=["Ours", "Bare"], device="cpu").runs
    assert [list(run.steps) for run in runs[:2]] == [
        ["prepare-splits", "base-train", "finetune", "ttl", "evaluate"],
        ["prepare-splits", "finetune", "evaluate"],
    ]
    assert runs[1].steps["finetune"].options == {"model": "none"}
    assert (runs[0].steps["ttl"].settings.device, runs[0].steps["evaluate"].options) == (
        "cpu",
        {"device": "cpu"},
    )


def test_a_dry_run_needs_no_data_and_writes_nothing(cli, pipeline, tmp_path):
    result = cli("run", pipeline(), "--dry-run")
    assert result.stdout.splitlines()[3].split() == [
        "3",
        "finetune",
        "1",
        "2",
        "shots=3",
        "seed=0",
        'method="tfa"',
    ]
    assert "36 runs in 76 steps" in result.stderr
    planned = cli("run", pipeline(), "--dry-run", "--json").json
    assert (planned["missing"], planned["steps"][2]["settings"]["method"]) == (["data"], "tfa")
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


@pytest.mark.parametrize(
    ("edit", "args", "message"),
    [
        ({"more": "ttl.uper = 0.9"}, [], "(+ TTL, split=1, shots=3, seed=0): There is no setting 'uper'"),
        ({"more": "tll = true"}, [], "'tll' is not a stage"),
        ({"more": "[fine-tune]"}, [], "'fine-tune' is not a table of a pipeline"),
        ({"more": "[when.k.3]"}, [], "[when.k] names no axis"),
        ({"more": '[table]\nmetrics = ["ap50"]'}, [], "'ap50' is not a metric"),
        ({"more": '[table]\nmetrics = ["novel.ap5"]'}, [], "'novel.ap5' is not a metric"),
        ({"old": "{seed}", "new": "{seeds}"}, [], "uses {seeds}"),
        ({"old": 'seed = "{seed}"'}, [], "seed = 0 and seed = 1 give the same runs"),
        ({"old": "[base-train]"}, [], "has no model to work on. Add a [base-train] table"),
        ({"old": 'sources = "{data}"'}, [], "names no data"),
        ({"old": '"{data}"', "new": "3"}, [], "sources = 3 is not a path"),
        ({"old": "nwpu-{split}", "new": "nwpu{split}x"}, [], "nwpu1x"),
        ({}, ["--set", "matrix.shots=[3,0]"], "shots = 0"),
        ({}, ["--set", "matrix.seed=[1,1]"], "seed has a value twice"),
        ({}, ["--set", "matrix.seed=[]"], "at least 1 item"),
        ({}, ["--set", f"matrix.seed={list(range(1000))}"], "12,000 runs, over the limit"),
        ({}, ["--set", "finetune.shots=5"], "--set matrix.shots="),
        ({}, ["--set", "steps=5"], "as in finetune.steps"),
        ({}, ["--set", "paths.dta=x"], "has no paths.dta"),
        ({}, ["--set", "tile.size=500"], "which no run has"),
        ({}, ["--variant", "tfa"], "It has: TFA; Ours; + TTL"),
    ],
)
def test_dry_run_reports_each_error(cli, pipeline, edit, args, message):
    result = cli("run", pipeline(**edit), "--dry-run", *args)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_dry_run_prints_no_credential(cli, pipeline, options):
    url = "http://127.0.0.1/scene.tif"
    result = cli("run", pipeline(), "--dry-run", "--set", f"paths.data={url}?sig=0123456789", *options)
    assert f'"{url}"' in result.stdout
    assert "0123456789" not in result.stdout + result.stderr


def test_the_documented_pipeline_is_valid(tmp_path):
    page = (ROOT / "docs/pipelines.md").read_text(encoding="utf-8")
    (tmp_path / "a.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    assert len(plan(tmp_path / "a.toml").runs) == 36


def test_shipped_pipelines_are_valid_and_found_by_name(cli):
    assert list(list_bundled_pipelines().values()) == sorted((ROOT / "pipelines").glob("*.toml"))
    for name, path in list_bundled_pipelines().items():
        assert find_pipeline(name) == find_pipeline(f"pipelines/{name}.toml") == path
        assert plan(name).runs
    assert "There is no pipeline file mine/nwpu.toml" in cli("run", "mine/nwpu.toml").stderr


def test_the_wheel_lists_every_package_and_the_pipelines():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.relative_to(ROOT).parent.parts) for path in ROOT.glob("fsodkit/**/*.py")}
    assert set(listed) == found | {"fsodkit.pipelines"}


def test_tilde_expands_to_the_home_directory_in_every_path(pipeline, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    pipeline_plan = plan(pipeline(), "paths.data=~/X", "prepare-splits.test_list={data}/test.txt")
    assert pipeline_plan.steps[0].files == {
        "sources": [f"{tmp_path}/X"],
        "test_list": f"{tmp_path}/X/test.txt",
    }
