import pytest

PIPELINE = """
[paths]
data = "data"

[matrix]
split = [1, 2]
shots = [3, 10]
seed = [0, 1, 2]

[prepare-splits]
sources = "{data}"
preset = "nwpu-{split}"

[base-train]

[finetune]
shots = "{shots}"
seed = "{seed}"

[variants.TFA]
finetune.method = "tfa"

[variants.Ours]

[variants."+ TTL"]
ttl.mode = "stream"
"""


@pytest.fixture
def pipeline(tmp_path):
    """A function that writes `PIPELINE` with `old` replaced by `new`, followed by `more`."""

    def write(more="", old="", new=""):
        path = tmp_path / "study.toml"
        path.write_text(PIPELINE.replace(old, new) + more, encoding="utf-8")
        return path

    return write
