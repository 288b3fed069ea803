"""`python -m benchmarks.reviewer`: what 100 actions on the review page gain, simulated from the ground truth.

After `find` with ten examples per class, a simulated reviewer corrects areas and retrains: either the areas
that the page proposes, or areas of the same size at random positions. An action is one reject, one added or
adjusted box, or the confirmation of an area.

AP50 is measured before and after, on the objects and the detections outside the areas that were visited:
`own` for those of one strategy, and `common` for those of both.
"""

import argparse
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.find import draw_examples, score_detections
from benchmarks.find_cases import TEST, VALIDATION
from fsodkit.artifacts.store import Workspace
from fsodkit.cli.training_options import parse_backbone
from fsodkit.process import tune_process
from fsodkit.review.edits_file import EditsFile
from fsodkit.review.features import Change, Feature, Role
from fsodkit.review.proposals import compute_area_size
from fsodkit.review.results import list_pending_objects
from fsodkit.review.session import Session, StageOptions
from fsodkit.settings.find import FindSettings
from fsodkit.settings.load import load_settings
from fsodkit.structures.boxes import Flags, compute_centres, compute_iou
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
lazy from fsodkit.stages.find import find

STRATEGIES = ("proposed", "random")
_MATCH_IOU = 0.5
_MIN_ADJUSTABLE_IOU = 0.2
_MAX_RANDOM_ATTEMPTS = 1000


def find_inside(instances: Instances, areas: Instances) -> Flags:
    """Return the mask of the `instances` that are centred in one of `areas`."""
    centres = compute_centres(instances.boxes)[:, None]
    is_inside = ((centres >= areas.boxes[:, :2]) & (centres < areas.boxes[:, 2:])).all(2)
    return (is_inside & (instances.image_indices[:, None] == areas.image_indices)).any(1)


def match_greedily(
    detections: Instances, objects: Instances, min_iou: float, by_class: bool
) -> dict[int, int]:
    """Return a distinct object row for each detection row that has one, from the highest score down."""
    ious = compute_iou(detections.boxes[:, None], objects.boxes[None])
    if by_class:
        ious *= detections.labels[:, None] == objects.labels
    matches = {}
    for row in np.argsort(-detections.scores).tolist():
        if ious[row].max(initial=0) >= min_iou:
            matches[row] = int(ious[row].argmax())
            ious[:, matches[row]] = 0
    return matches


class Reviewer:
    """Corrects the detections of `session` from `ground_truth`. `marked_ids` are its examples."""

    def __init__(self, session: Session, ground_truth: Dataset, marked_ids: np.ndarray, clicks: bool) -> None:
        self.session = session
        self.ground_truth = ground_truth
        self.marked_ids = set(marked_ids.tolist())
        self.visited = Instances.from_boxes()
        self.action_count = 0
        self._clicks = clicks

    def list_detections(self) -> Instances:
        """Return the detections without a verdict, with the labels of the ground truth."""
        return list_pending_objects(self.session, self.ground_truth.classes)

    def draw_random_area(self, rng: np.random.Generator) -> Instances:
        """Return an area of the proposals' size at a random position, centred in no visited area."""
        size_px = compute_area_size(self.list_detections(), self.session.min_score)
        image_sizes = np.array([(image.width, image.height) for image in self.ground_truth.images])
        for _ in range(_MAX_RANDOM_ATTEMPTS):
            index = rng.choice(len(image_sizes), p=image_sizes.prod(1) / image_sizes.prod(1).sum())
            corner = rng.uniform(0, (image_sizes[index] - size_px).clip(0))
            box = np.r_[corner, np.minimum(corner + size_px, image_sizes[index])].round()
            area = Instances.from_boxes(box, image_indices=index)
            if not find_inside(area, self.visited).any():
                return area
        return Instances.from_boxes()

    def check_area(self, area: Instances, max_action_count: int) -> None:
        """Correct and confirm the one `area`, or stop when `action_count` reaches `max_action_count`."""
        actions = self._plan_actions(area)[: max_action_count - self.action_count]
        self.session.apply(Change([feature for features, _ in actions for feature in features]))
        self.marked_ids.update(id for _, ids in actions for id in ids)
        self.action_count += len(actions)
        self.visited = Instances.concatenate([self.visited, area])

    def _plan_actions(self, area: Instances) -> list[tuple[list[Feature], list[int]]]:
        """Return, for each action, the features that it adds and the ids of the objects that it marks."""
        index = int(area.image_indices[0])
        classes = self.ground_truth.classes
        objects = self.ground_truth.instances
        objects = objects[(objects.image_indices == index) & ~np.isin(objects.ids, list(self.marked_ids))]
        detections = self.list_detections()
        detections = detections[
            (detections.image_indices == index) & (detections.scores >= self.session.min_score)
        ]
        matches = match_greedily(detections, objects, _MATCH_IOU, by_class=True)
        is_shown = find_inside(detections, area)
        is_correct = np.isin(range(len(detections)), list(matches))
        false_positives = detections[is_shown & ~is_correct]
        is_detected = np.isin(range(len(objects)), list(matches.values()))
        missed = objects[find_inside(objects, area) & ~is_detected & ~objects.ignore]
        adjustments = match_greedily(false_positives, missed, _MIN_ADJUSTABLE_IOU, by_class=False)

        def create_example(instances: Instances, row: int, is_click: bool = False) -> Feature:
            box = np.tile(compute_centres(instances.boxes[row]), 2) if is_click else instances.boxes[row]
            return Feature.from_box(Role.EXAMPLES, index, box, classes[instances.labels[row]])

        actions = []
        for row, box in enumerate(false_positives.boxes):
            reject = Feature.from_box(Role.REJECTS, index, box)
            if row not in adjustments:
                actions.append(([reject], []))
                continue
            target = adjustments[row]
            is_settled = compute_iou(box, missed.boxes[target]) > _MATCH_IOU
            actions.append(
                ([create_example(missed, target), *([] if is_settled else [reject])], [missed.ids[target]])
            )
        for row in sorted(set(range(len(missed))) - set(adjustments.values())):
            actions.append(([create_example(missed, row, self._clicks)], [missed.ids[row]]))
        accepted = [row for row in matches if is_shown[row]]
        confirmation = [Feature.from_box(Role.COMPLETE, index, area.boxes[0])]
        confirmation += [create_example(detections, row) for row in accepted]
        return [*actions, (confirmation, [objects.ids[matches[row]] for row in accepted])]


def run_find(session: Session) -> None:
    session.set_detections(find(**session.build_find_arguments()))


def score_unchecked(detections: Instances, ground_truth: Dataset, *reviewers: Reviewer) -> tuple[float, int]:
    """Return AP50 outside what `reviewers` visited or marked, and the number of objects there."""
    areas = Instances.concatenate([reviewer.visited for reviewer in reviewers])
    objects = ground_truth.instances
    marked_ids = [id for reviewer in reviewers for id in reviewer.marked_ids]
    is_checked = find_inside(objects, areas) | np.isin(objects.ids, marked_ids)
    count = int((~is_checked & ~objects.ignore & ~objects.difficult).sum())
    if not count:
        return float("nan"), 0
    outside = detections[~find_inside(detections, areas)]
    return score_detections(outside, ground_truth, objects.ids[is_checked], 0.5)["ap50"], count


def measure_case(
    ground_truth: Dataset, seed: int, directory: Path, options: StageOptions, args: argparse.Namespace
) -> dict[str, Any]:
    """Return the AP50 of each strategy before and after, and how much it checked."""
    rng = np.random.default_rng(seed)
    example_ids = draw_examples(ground_truth, np.ones(len(ground_truth.instances), bool), rng)
    examples = ground_truth.instances[np.isin(ground_truth.instances.ids, example_ids)]
    first_path = directory / "first-edits.gpkg"
    first_path.unlink(missing_ok=True)
    first = Session(EditsFile(first_path, ground_truth.images), options)
    rows = zip(examples.image_indices.tolist(), examples.boxes, examples.labels, strict=True)
    first.apply(
        Change(
            [
                Feature.from_box(Role.EXAMPLES, index, box, ground_truth.classes[label])
                for index, box, label in rows
            ]
        )
    )
    run_find(first)
    before = list_pending_objects(first, ground_truth.classes)
    reviewers = {}
    for strategy in STRATEGIES:
        path = shutil.copyfile(first_path, directory / f"{strategy}-edits.gpkg")
        session = Session(EditsFile(path, ground_truth.images), options)
        reviewer = reviewers[strategy] = Reviewer(session, ground_truth, example_ids, args.clicks)
        for max_action_count in np.linspace(0, args.actions, args.rounds + 1)[1:].astype(int).tolist():
            while reviewer.action_count < max_action_count:
                is_random = strategy == "random"
                area = reviewer.draw_random_area(rng) if is_random else session.propose_area(reviewer.visited)
                checked_count = find_inside(ground_truth.instances, reviewer.visited).sum()
                if not len(area) or checked_count >= args.max_checked * len(ground_truth.instances):
                    break
                reviewer.check_area(area, max_action_count)
            run_find(session)
    result = {}
    for strategy, reviewer in reviewers.items():
        result |= {f"{strategy}_actions": reviewer.action_count, f"{strategy}_areas": len(reviewer.visited)}
        for scope, group in (("own", [reviewer]), ("common", list(reviewers.values()))):
            prefix = f"{strategy}_{scope}"
            result[f"{prefix}_before"], result[f"{prefix}_objects"] = score_unchecked(
                before, ground_truth, *group
            )
            result[f"{prefix}_after"] = score_unchecked(reviewer.list_detections(), ground_truth, *group)[0]
    return result


def main() -> None:
    cases = TEST | VALIDATION
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(TEST))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--actions", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=1, help="how many retrainings share the actions")
    parser.add_argument("--max-checked", type=float, default=0.5, help="stop at this fraction of the objects")
    parser.add_argument("--clicks", action="store_true", help="add missed objects as points, not as boxes")
    parser.add_argument("--backbone", help="as for `fsodkit find`")
    parser.add_argument("--steps", type=int, help="as for `fsodkit find`")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="as for `fsodkit find`"
    )
    parser.add_argument("--work", type=Path, required=True, help="a directory outside the checkout")
    args = parser.parse_args()
    tune_process()
    logging.disable(logging.WARNING)
    backbone, weights = parse_backbone(args.backbone)
    runs = []
    for name in args.cases:
        directory = args.work.resolve() / name
        directory.mkdir(parents=True, exist_ok=True)
        ground_truth = cases[name](directory)
        for seed in args.seeds:
            finetune = {"detector": {"backbone": backbone}, "steps": args.steps, "seed": seed}
            settings = load_settings(FindSettings, sets=args.set, finetune=finetune)
            paths = [image.path for image in ground_truth.images]
            options = StageOptions(paths, Workspace.open(directory / "workspace"), settings, weights=weights)
            runs.append(measure_case(ground_truth, seed, directory, options, args))
            rounded = {key: round(value, 3) for key, value in runs[-1].items()}
            print(json.dumps({"case": name, "seed": seed, **rounded}), flush=True)
    reductions = {}
    for prefix in (f"{strategy}_{scope}" for scope in ("own", "common") for strategy in STRATEGIES):
        before, after = (
            1 - np.nanmean([run[f"{prefix}_{time}"] for run in runs]) for time in ("before", "after")
        )
        reductions[prefix] = round(float(1 - after / before), 3)
    print(json.dumps({"mean_ap50_error_reduction": reductions}))


if __name__ == "__main__":
    main()
