import pytest

from pointprime.datasets.classes import Classes
from pointprime.settings import Settings
from pointprime.tasks.segmentation.metrics import ConfusionMatrix


def test_scores_match_a_manual_calculation():
    confusion = ConfusionMatrix(Classes.from_codes([2, 5, 6], {"asprs"}, Settings()))
    confusion.add_pairs({(2, 2): 2, (2, 6): 1, (6, 6): 1, (0, 5): 1, (9, 2): 1})
    scores = confusion.compute_scores()
    # The model lacks class 9, which still counts. 5 is absent, and 0 is not scored.
    ious = {entry["code"]: entry["iou"] for entry in scores["classes"]}
    assert ious == {2: 50, 5: None, 6: 50, 9: 0}
    assert scores["miou"] == pytest.approx(100 / 3)
    assert scores["accuracy"] == 60
    ground, _, building, water = scores["classes"]
    assert [building[key] for key in ("precision", "recall")] == [50, 100]
    assert ground["f1"] == building["f1"] == pytest.approx(200 / 3)
    assert [water[key] for key in ("precision", "recall", "f1")] == [None, 0, 0]
    assert confusion.compute_scores(min_points=2)["miou"] == 50


def test_semantickitti_merges_moving_classes_and_scores_absent_ones_zero():
    confusion = ConfusionMatrix(Classes.from_codes([], {"semantickitti"}, Settings()))
    confusion.add_pairs(dict.fromkeys([(10, 10), (252, 10), (60, 40), (52, 10), (99, 10)], 1))
    scores = confusion.compute_scores()
    assert scores["miou"] == 100
    assert scores["official"] == pytest.approx(200 / 19)
