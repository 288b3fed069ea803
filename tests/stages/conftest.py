import pytest

from tests.trained_workspace import build_workspace


@pytest.fixture(scope="module")
def trained(tmp_path_factory, run_cli, tiny_weights):
    """A workspace with a model of each training stage. It is per module, since tests add to it."""
    return build_workspace(tmp_path_factory.mktemp("training"), run_cli, tiny_weights)
