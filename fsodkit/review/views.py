"""A session as the JSON and the arrays that the page draws."""

from collections import Counter
from typing import Any

import numpy as np
import shapely

from fsodkit.review.features import Feature, Role
from fsodkit.review.jobs import Job
from fsodkit.review.session import Session, find_label_indices
from fsodkit.settings.count import MAX_PLOTS


def describe_session(session: Session) -> dict[str, Any]:
    """Return what does not depend on the scene in view: classes, totals, the round and the plots."""
    classes = session.list_classes()
    features = session.edits.list_features()
    labels = [feature.label for feature in features if feature.role == Role.EXAMPLES and feature.label]
    example_counts = np.bincount(find_label_indices(labels, classes), minlength=len(classes))
    pending_counts = np.zeros(len(classes), int)
    round_record = None
    if session.round:
        class_indices = find_label_indices(session.round.classes, classes)
        for index, scene in enumerate(session.round.scenes):
            is_pending = ~session.find_reviewed(index) & (scene.instances.scores >= session.min_score)
            pending_counts += np.bincount(
                class_indices[scene.instances.labels[is_pending]], minlength=len(classes)
            )
        round_record = {
            "id": session.round.artifact.id,
            "model": session.round.artifact.manifest.summary.get("model"),
            "classIndices": class_indices.tolist(),
            "minScore": session.round.min_score,
            "addedCount": len(session.changes[0]),
            "droppedCount": len(session.changes[1]),
        }
    return {
        "revision": session.edits.revision,
        "classes": [
            {"name": name, "exampleCount": int(examples), "pendingCount": int(pending)}
            for name, examples, pending in zip(classes, example_counts, pending_counts, strict=True)
        ],
        "featureCounts": Counter(feature.role for feature in features),
        "minScore": session.min_score,
        "round": round_record,
        "plots": [
            {"image": plot.image_index, "box": plot.box, "isChecked": plot.record.checked}
            for plot in session.plots
        ],
        "canExtendSample": all(
            len(session.plots) < min(plot.record.frame_size, MAX_PLOTS) for plot in session.plots[:1]
        ),
        "estimates": session.edits.state.get("estimates", {}),
    }


def describe_scene(session: Session, image_index: int) -> dict[str, Any]:
    """Return a scene's features, and the indices of the detections that they settle."""
    classes = session.list_classes()
    features = session.edits.list_features(image_index)
    names = [name for name in {feature.label for feature in features} if name]
    labels = dict(zip(names, find_label_indices(names, classes).tolist(), strict=True))
    return {
        "image": image_index,
        "features": [_describe_feature(feature, labels.get(feature.label, -1)) for feature in features],
        "reviewed": np.flatnonzero(session.find_reviewed(image_index)).tolist() if session.round else [],
    }


def describe_changes(session: Session, image_index: int) -> dict[str, Any]:
    """Return the boxes that the last retraining added to a scene and dropped from it."""
    added, dropped = (
        part.boxes[part.image_indices == image_index].round(2).tolist() for part in session.changes
    )
    return {"added": added, "dropped": dropped}


def describe_job(job: Job | None) -> dict[str, Any] | None:
    if job is None:
        return None
    tasks = [
        {
            "description": task.description,
            "done": task.done,
            "total": task.total,
            "remaining": task.remaining_s,
        }
        for task in job.tasks
    ]
    return {
        "isRunning": job.is_running,
        "message": job.message,
        "tasks": tasks,
        "warnings": job.warnings,
        "error": job.error,
    }


def encode_detections(session: Session, image_index: int) -> bytes:
    """Return a scene's detections as little-endian float64 rows: the box, the score and the round's label."""
    instances = session.get_round().scenes[image_index].instances
    return np.column_stack([instances.boxes, instances.scores, instances.labels]).astype("<f8").tobytes()


def _describe_feature(feature: Feature, label: int) -> dict[str, Any]:
    record: dict[str, Any] = {"role": feature.role, "id": feature.fid, "box": feature.box, "label": label}
    if feature.role == Role.COMPLETE:  # drawn in a GIS, it can have any shape
        rings = shapely.get_rings(shapely.get_parts(feature.geometry))
        record["rings"] = [shapely.get_coordinates(ring).tolist() for ring in rings]
    return record
