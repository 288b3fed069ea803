import pytest
from pydantic import PositiveInt

from fsodkit.errors import InputError
from fsodkit.settings.base import Settings
from fsodkit.settings.evaluate import EvaluateSettings
from fsodkit.settings.find import FindSettings
from fsodkit.settings.finetune import FinetuneSettings
from fsodkit.settings.load import load_settings, parse_overrides
from fsodkit.settings.prepare_splits import PrepareSplitsSettings
from fsodkit.settings.tile import TileSettings
from fsodkit.settings.ttl import TtlSettings


class Head(Settings):
    width: int = 1
    name: str = "plain"


class Training(Settings):
    steps: PositiveInt = 10
    seed: int = 5
    rate: float = 0.1
    head: Head = Head(width=2)


def test_flags_override_sets_which_override_the_file(tmp_path):
    config = tmp_path / "a.toml"
    config.write_bytes("\ufeffsteps = 1\r\nseed = 1\r\nrate = 1\r\n[head]\r\nname = 'é'\r\n".encode())
    loaded = load_settings(
        Training, config=config, sets=["steps=2", "seed=2", "head.width=3"], seed=0, rate=None
    )
    assert loaded == Training(steps=2, seed=0, rate=1, head=Head(width=3, name="é"))


@pytest.mark.parametrize("word", ["false", "False", "off", "no", "0"])
def test_false_strings_disable_dependent_defaults(word):
    loaded = load_settings(FinetuneSettings, sets=[f"additions={word}"], shots=1)
    assert loaded == FinetuneSettings(shots=1, additions=False)


def test_none_unsets_only_optional_settings():
    assert load_settings(TtlSettings, sets=["crop=none"]).crop is None
    assert load_settings(Training, sets=["head.name=none"]).head.name == "none"


def test_nested_override_keeps_other_stage_defaults():
    assert load_settings(Training, head={"name": "x", "width": None}).head == Head(width=2, name="x")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("false", False),
        ("[1, 2]", [1, 2]),
        ("st-fsod", "st-fsod"),
        ("a b=c", "a b=c"),
        ('"7"', "7"),
    ],
)
def test_override_values_parse_as_toml_or_string(text, value):
    assert parse_overrides([f"a.b={text}"]) == {"a": {"b": value}}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("step=1", "no setting 'step'. Did you mean steps?"),
        ("width=1", "Did you mean head.width?"),
        ("zzz=1", "The settings are: steps, seed, rate, head.width, head.name."),
        ("steps=0", "steps = 0: Input should be greater than 0"),
        ("rate=nan", "rate = nan: Input should be a finite number"),
        ("head.width=wide", "head.width = 'wide'"),
        ("steps", "is not KEY=VALUE"),
    ],
)
def test_invalid_setting_error_names_key_and_cause(item, message):
    with pytest.raises(InputError) as error:
        load_settings(Training, sets=[item])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"a = 1\nb = x", "line 2"),
        (b"# \xe9", "not UTF-8"),
        (b" " * 2**21, "limit"),
    ],
    ids=["missing", "syntax", "encoding", "size"],
)
def test_invalid_file_error_names_file(tmp_path, content, message):
    if content:
        (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.toml.*{message}"):
        load_settings(Training, config=tmp_path / "a.toml")


@pytest.mark.parametrize("settings", [EvaluateSettings, FindSettings, PrepareSplitsSettings, TileSettings])
def test_none_is_a_value_of_label_field(settings):
    assert load_settings(settings, label_field="none").label_field == "none"
    assert load_settings(settings, sets=["label_field=null"]).label_field is None


@pytest.mark.parametrize("key", ["bands", "alpha", "label_field", "label_format"])
def test_evaluate_rejects_unused_tile_settings(key):
    with pytest.raises(InputError, match=f"no setting 'tile.{key}'"):
        load_settings(EvaluateSettings, sets=[f"tile.{key}=1"])
