from tests.artifacts.conftest import format1_models, ws
from tests.stages.test_added_classes import extended, models

__all__ = ["extended", "format1_models", "models", "ws"]
