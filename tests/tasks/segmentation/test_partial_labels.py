from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import QUICK, site, write_las

import pointprime as pp
from pointprime.data.cloud import Cloud
from pointprime.data.codes import UNLABELLED
from pointprime.data.sources import FIRST_SET_CODE, compute_point_weights, make_code_map
from pointprime.datasets.classes import Classes
from pointprime.objectives.cross_entropy import compute_weighted_cross_entropy
from pointprime.settings import Settings
from pointprime.tasks.segmentation.lovasz import compute_lovasz_loss, sample_indices
from pointprime.tasks.segmentation.partial_labels import LabelTable

NOT_GROUND = FIRST_SET_CODE
CLASSES = Classes.from_codes([2, 5, 6], {"asprs"}, Settings())


def make_table(ground_tolerance=0):
    return LabelTable(CLASSES, {NOT_GROUND: (5, 6)}, ground_tolerance, voxel_size=0.5)


def test_the_loss_of_a_set_is_that_of_its_summed_probability():
    table = make_table()
    loss = table.build_loss(Counter({2: 10, 5: 5, 6: 5}))
    labels = torch.from_numpy(table.get_code_labels(np.array([2, NOT_GROUND, np.nan])))
    probabilities = torch.tensor([[0.5, 0.25, 0.25], [0.1, 0.2, 0.7], [0.2, 0.3, 0.5]])
    value = loss.compute_cross_entropy(probabilities.log(), labels)
    assert value.item() == pytest.approx(-np.log([0.5, 0.9]).mean())


def test_single_classes_have_the_ordinary_losses():
    loss = make_table().build_loss(Counter({2: 800, 5: 100, 6: 100}))
    log_probabilities = torch.randn(500, 3).log_softmax(1)
    labels = torch.randint(UNLABELLED, 3, (500,))
    weights = torch.tensor([1.0, 2, 2])
    torch.testing.assert_close(
        loss.compute_cross_entropy(log_probabilities, labels),
        compute_weighted_cross_entropy(log_probabilities, labels, weights),
    )
    torch.manual_seed(1)
    rows = sample_indices(weights[labels] * (labels != UNLABELLED))
    torch.manual_seed(1)
    torch.testing.assert_close(
        loss.compute_lovasz_loss(log_probabilities, labels),
        compute_lovasz_loss(log_probabilities[rows].exp(), labels[rows]),
    )


def test_any_class_of_a_set_is_a_correct_prediction():
    table = make_table()
    loss = table.build_loss(Counter({2: 10, 5: 10, 6: 10, NOT_GROUND: 10}))
    labels = torch.from_numpy(table.get_code_labels(np.array([2, 5, 6, NOT_GROUND])))

    def compute_loss(last_class):
        logits = 30 * torch.eye(3)[[0, 1, 2, last_class]]
        return loss.compute_lovasz_loss(logits.log_softmax(1), labels).item()

    assert compute_loss(1) == compute_loss(2) == pytest.approx(0, abs=1e-6)
    assert compute_loss(0) > 0.1


def test_points_near_the_ground_may_be_ground():
    x, y = np.indices((20, 20)).reshape(2, -1)
    ground = np.column_stack([x, y, 0.5 * x, np.full(len(x), 2)])
    others = [[9.5, 9.5, 4.75 + 0.2, 5], [9.5, 9.5, 4.75 + 0.4, 5], [9.5, 9.5, 4.75, np.nan]]
    table = make_table(ground_tolerance=0.3)
    labels = table.get_crop_labels(Cloud(np.concatenate([ground, others]), has_codes=True))
    is_allowed = table.build_loss(Counter({2: 9, 5: 9})).log_membership == 0
    assert is_allowed[labels[-3:-1]].tolist() == [[True, True, False], [False, True, False]]
    assert labels[-1] == UNLABELLED


def test_sources_map_codes_and_weight_files():
    sources = Settings.from_options(
        sources=[
            {"files": ["north/*.laz"], "codes": {"1": [6, 5], "2": 2}, "weight": 3},
            {"files": ["*"]},
        ]
    ).sources
    paths = [Path("north/a.laz"), Path("north/b.laz"), Path("south/a.laz")]
    assert make_code_map(sources, paths[0]) == {1: NOT_GROUND, 2: 2}
    assert make_code_map(sources, paths[2]) is None
    point_counts = np.array([100, 200, 5000])
    assert point_counts * compute_point_weights(sources, paths, point_counts) == pytest.approx(
        [1, 2, 1]
    )


@pytest.fixture(scope="module")
def producers(tmp_path_factory):
    """One producer labels only buildings, and another only vegetation, with a code of its own."""
    root = tmp_path_factory.mktemp("producers")
    for seed in range(2):
        xyz, codes = site(seed)
        write_las(root / f"north{seed}.laz", xyz, np.where(np.isin(codes, [2, 6]), codes, 1))
        write_las(root / f"south{seed}.laz", xyz, np.select([codes == 2, codes == 5], [2, 30], 1))
    return root


SOURCES = [
    {"files": ["north*"], "codes": {1: [1, 5], 2: 2, 6: 6}},
    {"files": ["south*"], "codes": {1: [1, 6], 2: 2, 30: 5}},
]


def test_producers_with_different_schemes_train_together(producers, tmp_path):
    options = {"steps": 200, "crops": 2, "crop_points": 2500, "voxel_size": 0.2}
    run = pp.finetune(producers, tmp_path, sources=SOURCES, widths=(16, 32, 32, 32), **options)[
        "run"
    ]
    model = pp.load_model(run)
    assert model.class_codes == (1, 2, 5, 6)
    xyz, codes = site(0)
    predicted = model.predict(xyz)
    for code in (2, 5, 6):
        assert np.mean(predicted[codes == code] == code) > 0.7


def test_sets_work_with_self_training_and_validation(producers, tmp_path):
    xyz, codes = site(5)
    validation = write_las(tmp_path / "north5.laz", xyz, np.where(np.isin(codes, [2, 6]), codes, 1))
    result = pp.finetune(
        producers, tmp_path / "run", sources=SOURCES, unlabelled=producers, val=validation, **QUICK
    )
    assert {entry["code"] for entry in result["val"]["classes"] if entry["points"]} == {2, 6}


def test_a_file_of_no_source_is_refused(producers, tmp_path):
    with pytest.raises(pp.PointprimeError, match=r"south0\.laz: matches no pattern"):
        pp.finetune(producers, tmp_path, sources=SOURCES[:1], **QUICK)
