import pytest
import torch

from pointprime.datasets.classes import Classes
from pointprime.settings import Settings
from pointprime.tasks.detection.metrics import DetectionMetrics
from pointprime.tasks.detection.network import Detections


def make_unit_cubes(xs):
    return torch.tensor([(x, 0, 0, 1, 1, 1, 0) for x in xs], dtype=torch.float64).view(-1, 7)


def score_scenes(*scenes):
    """Each scene is the detections' x and scores as beds, then the true boxes' x and classes."""
    metrics = DetectionMetrics(Classes.from_box_labels({"bed", "sofa"}, set(), Settings()))
    for xs, bed_scores, true_xs, codes in scenes:
        scores = torch.tensor([[score, 0.01] for score in bed_scores]).view(-1, 2)
        detections = Detections(make_unit_cubes(xs), scores)
        point_counts = torch.ones(len(codes)).long()
        metrics.add_scene(detections, make_unit_cubes(true_xs), codes, point_counts)
    return metrics.compute_scores()


def test_average_precision_matches_a_manual_calculation():
    """By score: a match, a duplicate, a false positive, a match of IoU 1/3, and a match."""
    scores = score_scenes(
        ([0, 0.1, 10.5], [0.9, 0.8, 0.6], [0, 10], [1, 1]),
        ([5], [0.7], [], []),
        ([20], [0.5], [20, 30], [1, 1]),
    )
    bed, sofa = scores["classes"]
    assert bed["ap25"] == pytest.approx(100 * (1 + 3 / 5 + 3 / 5) / 4)
    assert bed["ap50"] == pytest.approx(100 * (1 + 2 / 5) / 4)
    assert sofa["ap25"] is None
    assert scores["map25"] == bed["ap25"]


def test_a_detection_is_never_matched_with_its_second_best_box():
    assert score_scenes(([0, 0.1], [0.9, 0.8], [0, 0.4], [1, 1]))["map25"] == 50


def test_a_class_that_the_model_lacks_scores_zero():
    scores = score_scenes(([0], [0.9], [0, 9], [1, "lamp"]), ([], [], [], []))
    by_name = [(entry["name"], entry["ap25"]) for entry in scores["classes"]]
    assert by_name == [("bed", 100), ("sofa", None), ("lamp", 0)]
