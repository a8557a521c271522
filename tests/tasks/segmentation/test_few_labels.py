"""The procedure for few labels: its parts, and each kind of initial model."""

import logging

import numpy as np
import pytest
import torch
from samples import QUICK

import pointprime as pp
from pointprime.data.codes import UNLABELLED
from pointprime.datasets.classes import Classes
from pointprime.datasets.simulated.sensor import SpinningSensor
from pointprime.datasets.simulated.sources import Simulation, StreetSource
from pointprime.settings import Settings
from pointprime.tasks.segmentation.few_labels.features import FeatureSample
from pointprime.tasks.segmentation.few_labels.matching import (
    match_by_affinity,
    match_by_definition,
)
from pointprime.tasks.segmentation.few_labels.prior_probe import PriorProbe
from pointprime.tasks.segmentation.few_labels.propagation import (
    find_label_sources,
    propagate_by_features,
)

SIMULATION = Simulation(
    source=StreetSource(sensor=SpinningSensor()),
    class_names=("car", "truck", "road", "traffic-sign"),
)


def make_grid(x, y, z):
    return np.stack(np.meshgrid(x, y, z), -1).reshape(-1, 3)


def test_a_label_spreads_over_its_object_or_over_the_ground():
    axis = np.arange(-3, 3, 0.1)
    heights = np.arange(0.3, 3.5, 0.1)
    parts = make_grid(axis, axis, 0), make_grid(0, 0, heights), make_grid(0.6, 0, heights)
    xyz = np.concatenate(parts)
    part_indices = np.repeat(range(3), list(map(len, parts)))
    ground_row, pole_row = (abs(xyz - point).sum(1).argmin() for point in ([0.3, 0, 0], [0, 0, 1]))
    sources = find_label_sources(xyz, np.isin(range(len(xyz)), [ground_row, pole_row]), 0.1)
    for row, part_index, distance in ((ground_row, 0, 0.9), (pole_row, 1, 1.5)):
        distances = np.linalg.norm(xyz - xyz[row], axis=1)
        is_clear = abs(distances - distance) > 0.01
        expected = (part_indices == part_index) & (distances < distance)
        np.testing.assert_array_equal((sources == row)[is_clear], expected[is_clear])


def test_an_airborne_label_keeps_to_its_height():
    axis = np.arange(-4, 4, 0.4)
    xyz = np.concatenate([make_grid(axis, axis, 0), make_grid(0, 0, np.arange(0.4, 8, 0.4))])
    sources = find_label_sources(xyz, np.isclose(xyz[:, 2], 4), 0.4)
    np.testing.assert_allclose(xyz[sources >= 0, 2], [3.2, 3.6, 4, 4.4, 4.8])


def test_feature_propagation_needs_both_proximity_and_similarity():
    xyz = torch.tensor([[0.0, 0, 0], [0.5, 0, 0], [0.5, 0, 0], [3, 0, 0]])
    features = torch.tensor([[1.0, 0], [1, 0.1], [0, 1], [1, 0]])
    labels = torch.tensor([4, UNLABELLED, UNLABELLED, UNLABELLED])
    assert propagate_by_features(xyz, features, labels, 0.1).tolist() == [4, 4, -1, -1]


def test_classes_match_by_scheme_code_after_merging_or_else_by_name():
    kitti = Classes.from_codes([10, 40], {"semantickitti"}, Settings(merge={18: 10}))
    matches = match_by_definition(SIMULATION, kitti)
    assert [kitti.codes[matches[index]] for index in range(4)] == [10, 10, 40, 81]
    names = {10: "Traffic signs", 11: "Car", 40: "tram"}
    assert match_by_definition(
        SIMULATION, Classes.from_codes(names, {None}, Settings(names=names))
    ) == {3: 0, 0: 1}


def test_assignment_needs_affinity_and_gives_a_class_all_its_parts():
    affinities = np.array(
        [[0.9, 0.0, 0.19], [0.1, 0.1, 0.15], [0.0, 0.6, 0.15], [0.0, 0.3, 0.15], [0.0, 0.0, 0.05]]
    )
    assert match_by_affinity({}, affinities) == {0: 0, 2: 1, 3: 1}
    assert match_by_affinity({0: 2}, affinities) == {0: 2, 2: 1, 3: 1}


def test_the_probe_keeps_the_priors_and_learns_an_unmatched_class():
    centres = torch.tensor([[3.0, 0, 0], [0, 3, 0], [3, 0, 6]])  # the head takes 2 for 0
    head = torch.nn.Linear(3, 2).requires_grad_(False)
    head.weight[:] = torch.tensor([[1.0, 0, 0], [0, 1, 0]])
    labels = torch.arange(3).repeat(30)
    truth = torch.multinomial(torch.tensor([0.85, 0.05, 0.1]), 3000, replacement=True)
    features, background = (centres[rows] + torch.randn(len(rows), 3) for rows in (labels, truth))
    probe = PriorProbe(head, {0: 0, 1: 1}, FeatureSample(features, labels, background), 4)
    predicted = probe(background).argmax(1)
    assert all((predicted[truth == label] == label).float().mean() > 0.8 for label in range(3))
    assert predicted.max() == 2  # the fourth class has no labels


@pytest.mark.parametrize(
    ("start", "options", "losses"),
    [
        ("simulated", {}, {"pseudo_labelled", "simulated", "propagated"}),
        ("simulated", {"freeze": True}, {"pseudo_labelled", "simulated", "propagated"}),
        ("plain", {}, {"cross_entropy", "lovasz", "teacher"}),
        (None, {}, {"cross_entropy", "lovasz"}),
        (None, {"backbone": "pointnet2"}, {"cross_entropy", "lovasz"}),
    ],
)
def test_few_labels_are_detected_and_give_an_ordinary_model(
    start, options, losses, clicked, simulated_start, pretrained, tmp_path
):
    init = {"simulated": simulated_start["run"], "plain": pretrained, None: None}[start]
    result = pp.finetune(clicked, tmp_path, init=init, **QUICK | options)
    model = pp.load_model(tmp_path)
    assert result["settings"]["few_labels"]["enabled"]
    assert losses <= result["last"].keys()
    assert ("teacher" in result["last"]) == ("teacher" in losses)
    assert result["settings"]["learning_rate"] == (1e-3 if init and not options else 4e-3)
    assert model.spec.simulation is None
    if init:
        is_unchanged = torch.equal(model.backbone.stem, pp.load_model(init).backbone.stem)
        assert is_unchanged == ("freeze" in options)


def test_settings_override_the_procedure_and_its_defaults(
    clicked, simulated_start, tmp_path, caplog
):
    options = QUICK | {"init": simulated_start["run"], "overwrite": True}
    result = pp.finetune(clicked, tmp_path, few_labels={"enabled": False}, **options)
    assert "cross_entropy" in result["last"]
    with caplog.at_level(logging.INFO, "pointprime"):
        result = pp.finetune(
            clicked, tmp_path, few_labels={"simulated": False}, learning_rate=4e-3, **options
        )
    assert "No crops are simulated" in caplog.text
    assert result["settings"]["learning_rate"] == 4e-3


def test_many_labels_keep_the_usual_procedure_with_the_matched_head(
    kitti, simulated_start, tmp_path
):
    start = pp.load_model(simulated_start["run"])
    result = pp.finetune(kitti, tmp_path, init=start.path, learning_rate=1e-9, **QUICK)
    model = pp.load_model(tmp_path)
    assert not result["settings"]["few_labels"]["enabled"]
    assert model.class_names == start.spec.simulation.class_names[:19]
    torch.testing.assert_close(model.network.head.output, start.simulated_head.output[:, :19])
