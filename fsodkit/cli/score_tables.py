"""Evaluation metrics, printed as tables on stderr."""

from collections.abc import Sequence
from typing import Any

from rich.box import SIMPLE
from rich.table import Column, Table

from fsodkit.cli.output import console
from fsodkit.report.page import format_percent

_HEADINGS = {
    "ap50": "AP50",
    "ap75": "AP75",
    "ap": "AP",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
}


def print_scores(summary: dict[str, Any]) -> None:
    """Print every metric of one evaluation's `summary`, by class and by group."""
    metrics = summary["metrics"]
    table = _create_table(["objects", *_HEADINGS.values()])

    def add_row(name: str, values: dict[str, Any], style: str = "") -> None:
        table.add_row(
            name, f"{values['objects']:,}", *(format_percent(values[key]) for key in _HEADINGS), style=style
        )

    for name, values in metrics["classes"].items():
        add_row(f"{name} (novel)" if name in summary["novel"] else name, values)
    table.add_section()
    for group in ("base", "novel", "all") if summary["novel"] else ("all",):
        add_row(group, metrics[group], "bold")
    console.print(table)
    lines = [
        f"{_describe_protocol(summary)} Precision, recall and F1 are at a score of {metrics['min_score']:g}."
    ]
    if (best_score := metrics["all"]["best_f1_score"]) is not None:
        lines.append(f"The best F1, {100 * metrics['all']['best_f1']:.1f}, is at {best_score:.2g}.")
    if (proposal_recall := metrics["novel"]["proposal_recall"]) is not None:
        lines.append(f"Proposals cover {proposal_recall:.1%} of the novel objects.")
    console.print("\n".join([*lines, *_list_caveats(summary)]), soft_wrap=True)


def print_comparison(names: Sequence[str], summaries: Sequence[dict[str, Any]]) -> None:
    """Print AP50 by class and by group, and the overall metrics, with a column for each of `summaries`."""
    all_metrics = [summary["metrics"] for summary in summaries]
    novel = {name for summary in summaries for name in summary["novel"]}
    table = _create_table(names)
    for name in dict.fromkeys(name for metrics in all_metrics for name in metrics["classes"]):
        values = (metrics["classes"].get(name, {}).get("ap50") for metrics in all_metrics)
        table.add_row(f"{name} (novel)" if name in novel else name, *map(format_percent, values))
    table.add_section()
    for group in ("base", "novel") if novel else ():
        table.add_row(
            f"{group} AP50",
            *(format_percent(metrics[group]["ap50"]) for metrics in all_metrics),
            style="bold",
        )
    for key, heading in _HEADINGS.items():
        table.add_row(
            f"all {heading}", *(format_percent(metrics["all"][key]) for metrics in all_metrics), style="bold"
        )
    console.print(table)
    lines = [f"Classes show AP50. {_describe_protocol(summaries[0])}"]
    if len({tuple(metrics["classes"]) for metrics in all_metrics}) > 1:
        lines.append(
            "Each is scored on the classes that it knows, so the `all` rows cover different classes."
        )
    for name, summary in zip(names, summaries, strict=True):
        lines += [f"{name}: {caveat}" for caveat in _list_caveats(summary)]
    console.print("\n".join(lines), soft_wrap=True)


def _create_table(headings: Sequence[str]) -> Table:
    columns = (Column(heading, justify="right", overflow="fold") for heading in headings)
    return Table(
        Column("class", overflow="fold"), *columns, box=SIMPLE, show_edge=False, collapse_padding=True
    )


def _describe_protocol(summary: dict[str, Any]) -> str:
    plural = "" if summary["images"] == 1 else "s"
    matching = "" if summary["metrics"]["geometry"] == "box" else f", by {summary['matching']}"
    return f"{summary['protocol']} on {summary['images']:,} {summary['unit']}{plural}{matching}."


def _list_caveats(summary: dict[str, Any]) -> list[str]:
    caveats = []
    if summary.get("learned_from_test"):
        caveats.append("This model has learned from the test images, though not from their labels.")
    if summary.get("examples"):
        caveats.append(f"{summary['examples']:,} examples given to find, and their objects, are not scored.")
    if summary.get("score_cutoff"):
        caveats.append(
            f"The list is cut at a score of {summary['score_cutoff']:.3g}. AP of the full list may be higher."
        )
    return caveats
