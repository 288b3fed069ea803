import numpy as np
import pytest

from benchmarks.reviewer import Reviewer, score_unchecked
from fsodkit.review.features import Role
from fsodkit.structures.dataset import Dataset
from fsodkit.structures.instances import Instances
from tests.review.harbour import BOXES, FALSE_POSITIVE, list_boxes, open_review, write_harbour


@pytest.fixture
def reviewer(tmp_path):
    session = open_review(tmp_path, detections=write_harbour(tmp_path))
    ground_truth = Dataset(session.images, ("boat",), Instances.from_boxes(BOXES))
    return Reviewer(session, ground_truth, np.empty(0, int), clicks=False)


def test_proposed_area_costs_its_corrections_and_one_confirmation(reviewer):
    session = reviewer.session
    before = reviewer.list_detections()
    assert score_unchecked(before, reviewer.ground_truth, reviewer)[0] < 1
    reviewer.check_area(session.propose_area(reviewer.visited), max_action_count=100)
    assert reviewer.action_count == 4
    assert list_boxes(session, Role.REJECTS) == [FALSE_POSITIVE]
    assert list_boxes(session, Role.EXAMPLES) == sorted(BOXES[row] for row in (1, 2, 11, 12))
    # The errors that were corrected are outside the score even before, so they are no gain.
    assert score_unchecked(before, reviewer.ground_truth, reviewer) == (1, 96)


def test_area_is_not_confirmed_when_the_actions_run_out(reviewer):
    reviewer.check_area(reviewer.session.propose_area(reviewer.visited), max_action_count=3)
    assert (reviewer.action_count, list_boxes(reviewer.session, Role.COMPLETE)) == (3, [])
