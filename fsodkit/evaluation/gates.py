"""`--fail-under`: minimum values for metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from fsodkit.errors import GateError, InputError
from fsodkit.structures.dataset import normalize_class_name

GROUPS = ("all", "base", "novel")
METRICS = ("ap", "ap50", "ap75", "ap50_auc", "precision", "recall", "f1", "best_f1", "proposal_recall")


class Gate(NamedTuple):
    """A minimum value, from 0 to 1, for one metric of one group of classes."""

    group: str
    """`all`, `base`, `novel` or `classes.<name>`."""
    metric: str
    min_value: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `GROUP.METRIC=VALUE`, such as `novel.ap50=0.8`. Raise `InputError` if it is invalid."""
        key, _, value = text.rpartition("=")
        group, _, metric = key.strip().removeprefix("metrics.").rpartition(".")
        if metric not in METRICS or not (group in GROUPS or group.startswith("classes.")):
            raise InputError(
                f"--fail-under {text!r}: expected GROUP.METRIC=VALUE, such as novel.ap50=0.8. GROUP is "
                f"{', '.join(GROUPS)} or classes.NAME, and METRIC is one of {', '.join(METRICS)}."
            )
        try:
            min_value = float(value)
        except ValueError:
            min_value = -1
        if not 0 <= min_value <= 1:
            raise InputError(f"--fail-under {text!r}: metrics are fractions from 0 to 1. For 80%, write 0.8.")
        return cls(group, metric, min_value)

    def get_value(self, metrics: Mapping[str, Any]) -> float | None:
        """Return the gated value in `metrics`; None if it is undefined."""
        if self.group in GROUPS:
            return metrics[self.group][self.metric]
        name = self.group.removeprefix("classes.")
        for class_name, class_metrics in metrics["classes"].items():
            if normalize_class_name(class_name) == normalize_class_name(name):
                return class_metrics[self.metric]
        raise InputError(f"--fail-under: no class {name!r} was scored. Use {', '.join(metrics['classes'])}.")


def check_gates(gates: Sequence[Gate], metrics: Mapping[str, Any], subject: str = "") -> None:
    """Raise `GateError`, naming `subject`, if `metrics` fails any of `gates`. An undefined metric fails."""
    failures = []
    for gate in gates:
        value = gate.get_value(metrics)
        if value is None:
            failures.append(f"{gate.group}.{gate.metric} could not be measured")
        elif value < gate.min_value:
            failures.append(f"{gate.group}.{gate.metric} is {value:.6g}, under {gate.min_value:g}")
    if failures:
        prefix = f"--fail-under for {subject}" if subject else "--fail-under"
        raise GateError(f"{prefix}: {'; '.join(failures)}.")
