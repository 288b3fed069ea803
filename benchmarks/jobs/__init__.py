"""The jobs by name, in execution order."""

from collections.abc import Callable

from benchmarks.harness import Bench
from benchmarks.jobs import files, network, predict, review, search, startup, tile, training, untuned

JOBS: dict[str, Callable[[Bench], None]] = {
    "tile": tile.compare_with_peers,
    "predict": predict.compare_with_peers,
    "yolo": predict.compare_with_yolo,
    "search": search.compare_with_yolo,
    "find-large": search.time_find,
    "train": training.compare_with_peers,
    "finetune": training.time_self_training,
    "evaluate": files.time_evaluate,
    "splits": files.time_prepare_splits,
    "startup": startup.time_help_and_reuse,
    "network": network.compare_with_matmul,
    "precision": network.compare_precisions,
    "scaling": untuned.measure_scaling,
    "untuned": untuned.time_detection,
    "untuned-training": untuned.time_training,
    "workspace": startup.time_large_workspace,
    "merge": predict.time_merge,
    "tile-large": tile.time_large_scene,
    "review": review.time_page,
}
